"""The report: one HTML file, which fetches nothing and runs no script."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.records import Record, blaming, read_record
from nnetbuild.model_dir.layouts import Layout
from nnetbuild.nnet.files.sources import read_network
from nnetbuild.nnet.summary import summarize
from nnetbuild.report.drawing import svg_lines
from nnetbuild.report.sections import (
    error_rate_section,
    errors_section,
    training_section,
    transcripts_section,
)

REPORT_FILE = "report.html"


def write_report(work: Path, path: Path) -> None:
    """Write to `path` the report of a recipe's or a training directory, as far as it has come."""
    training = Layout(work / "train")
    if not training.training_log.exists():
        training = Layout(work)
    network = read_network([_latest_model(work, training)], {}, allocate=False)
    write_lines(path, _page(work, training, summarize(network)))


def _latest_model(work: Path, training: Layout) -> Path:
    """Return the recipe's finished model, or else training's, or else its last checkpoint."""
    for model in (Layout(work / "model").model, training.model, training.last_checkpoint):
        if model.exists():
            return model
    raise InputError("there is no model here; give the --dir of a recipe or of train", work)


def _page(work: Path, training: Layout, network_facts: Record) -> Iterator[str]:
    title = escape(work.absolute().name)
    style = Path(__file__).with_name("style.css").read_text()
    yield f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<style>{style}</style><h1>{title}</h1>"
    yield f"<p>{escape(_subtitle(network_facts, work / 'results.json'))}</p>"
    yield from error_rate_section(work)
    yield from training_section(training.training_log)
    yield from errors_section(work / "decode/details.json")
    yield from transcripts_section(work / "ali")
    yield "<h2>Network</h2>"
    yield from svg_lines(network_facts["nodes"])
    yield "</html>"


def _subtitle(facts: Record, results_file: Path) -> str:
    """Return the main facts about the network, and then the recipe's note if it has one."""
    parts = [
        f"{facts['num_parameters']:,} parameters",
        f"context {-facts['left_context']} to {facts['right_context']}",
    ]
    parts += [f"{key} {facts[key]}" for key in ("epoch", "step") if key in facts]
    with blaming(results_file):
        if note := read_record(results_file).get("note"):
            parts.append(note)
        return ", ".join(parts)

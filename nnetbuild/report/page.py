"""The report. It needs no network and runs no script, and all that the data says is escaped."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import read_lines, read_text
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import read_network
from nnetbuild.nnet.summary import summarize
from nnetbuild.report.charts import chart_lines
from nnetbuild.report.drawing import svg_lines
from nnetbuild.search.scoring import DETAILS_VERSION

REPORT_FILE = "report.html"
_SETS = {"Test": "decode", "Test, greedy": "decode/greedy", "Held out": "decode/held_out"}
_ROWS, _UTTERANCES = 15, 200

Record = Mapping[str, Any]


def write_report(work: Path, path: Path) -> None:
    """Of a recipe's directory or a training directory, as far as it has come."""
    trained = work / "train" if (work / "train/log.jsonl").exists() else work
    training = ModelDirectory.at(trained).files
    models = (
        ModelDirectory.at(work / "model").model_file,
        training.model,
        training.checkpoints / "last",
    )
    if not (model := next(filter(Path.exists, models), None)):
        raise InputError("there is no model here; give the --dir of a recipe or of train", work)
    facts = summarize(read_network([model], {}, allocate=False))
    try:
        write_lines(path, _page(work, trained, facts))
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
        raise InputError("its log or results are damaged; run that stage again", work) from None


def _page(work: Path, trained: Path, facts: Record) -> Iterator[str]:
    name = escape(work.absolute().name)
    yield f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{name}</title>'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<style>{Path(__file__).with_name('style.css').read_text()}</style><h1>{name}</h1>"
    notes = [f"{facts['num_parameters']:,} parameters"]
    notes += [f"context {-facts['left_context']} to {facts['right_context']}"]
    notes += [f"{key} {facts[key]}" for key in ("epoch", "step") if key in facts]
    notes += filter(None, [_json(work / "results.json").get("note")])
    yield f"<p>{escape(', '.join(notes))}</p>"
    yield from _error_rates(work)
    yield from _training(trained / "log.jsonl")
    yield from _errors(_json(work / "decode/details.json"))
    yield "<h2>Network</h2>"
    yield from svg_lines(facts["nodes"])
    yield "</html>"


def _json(path: Path) -> Record:
    record: Record = json.loads(read_text(path)) if path.exists() else {}
    return record


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"<table><tr>{''.join(f'<th>{text}</th>' for text in heading)}</tr>"
    for row in rows:
        yield f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>"
    yield "</table>"


def _error_rates(work: Path) -> Iterator[str]:
    results = {name: _json(work / folder / "results.json") for name, folder in _SETS.items()}
    counts = ("words", "substitutions", "deletions", "insertions")
    rows = [
        (
            name,
            f"{own['wer']:.2f}",
            " to ".join(f"{b:.1f}" for b in own.get("interval", ())),
            *(own[key] for key in counts),
        )
        for name, own in results.items()
        if "wer" in own
    ]
    if rows:
        yield "<h2>Word error rate</h2>"
        yield from _table(["", "WER %", "95% interval", *map(str.capitalize, counts)], rows)


def _training(path: Path) -> Iterator[str]:
    lines = [line for _, line in read_lines(path) if line.endswith("}")] if path.exists() else []
    records = [json.loads(line) for line in lines]
    series = {
        name: points
        for name, event in (("training", "train"), ("held out", "held_out"))
        if (
            points := [
                (r["step"], r["objective"])
                for r in records
                if r["event"] == event and r["objective"] is not None
            ]
        )
    }
    if not series:
        return
    yield "<h2>Objective for each output frame</h2>"
    yield from chart_lines(series, "step")
    limited, done = Counter[str](), 0
    for record in (record for record in records if record["event"] == "train"):
        shares = {"All together": record["global_max_change"], **record["max_change"]}
        limited.update({name: share * (record["step"] - done) for name, share in shares.items()})
        done = record["step"]
    yield "<h2>Steps on which max-change acted</h2><table>"
    for name, steps in ((name, steps) for name, steps in limited.items() if steps):
        share = steps / done
        yield f"<tr><td>{escape(name)}</td><td>{share:.1%}</td>"
        yield f'<td><meter value="{share:.3f}"></meter></td></tr>'
    yield f"</table><p>It never acted on {sum(not n for n in limited.values())} others.</p>"


def _errors(details: Record) -> Iterator[str]:
    if not details:
        return
    if details["version"] > DETAILS_VERSION:
        raise InputError("a newer nnetbuild wrote details.json; upgrade to read it")
    yield '<h2>Errors</h2><div class="beside">'
    commonest = details["commonest_errors"][:_ROWS]
    yield from _table(
        ["Said", "Recognised", "Times"],
        ((said or "-", heard or "-", n) for said, heard, n in commonest),
    )
    speakers = sorted(details["speakers"].items(), key=lambda item: -item[1]["errors"])[:_ROWS]
    yield from _table(
        ["Speakers with most errors", "WER %", "Words"],
        ((s, f"{own['wer']:.1f}", own["words"]) for s, own in speakers),
    )
    wrong = list(details["aligned_errors"].items())
    yield f"</div><details><summary>{len(wrong)} utterances have errors</summary>"
    for key, pairs in wrong[:_UTTERANCES]:
        words = (
            escape(said)
            if said == heard
            else f"<del>{escape(said)}</del> <ins>{escape(heard)}</ins>"
            for said, heard in pairs
        )
        yield f"<p><b>{escape(key)}</b> {' '.join(words)}</p>"
    yield "</details>"

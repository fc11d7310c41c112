"""The report's sections, as lines of HTML. All that the data says is escaped.

A section has no lines if the run has not come as far as writing its file.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import chain, islice, takewhile
from operator import attrgetter
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.io.records import Record, blaming, read_log, read_record
from nnetbuild.io.text import read_blocks
from nnetbuild.recognize.alignment_scores import SCORES_FILE, read_scores
from nnetbuild.report.charts import Points, chart_lines
from nnetbuild.search.scoring import DETAILS_VERSION

_DECODED_SETS = {
    "Test": "decode",
    "Test, rescored": "decode_rescored",
    "Test, greedy": "decode/greedy",
    "Held out": "decode/held_out",
}
_WORD_COUNTS = ("words", "substitutions", "deletions", "insertions")
_MOST_ROWS = 15
_FEWEST_TRANSCRIPTS = 5
_MOST_UTTERANCES = 200


def error_rate_section(work: Path) -> Iterator[str]:
    """Yield a table with the word error rate of each set that a recipe has decoded."""
    rows = []
    for name, folder in _DECODED_SETS.items():
        path = work / folder / "results.json"
        with blaming(path):
            results = read_record(path)
            if "wer" in results:
                interval = " to ".join(f"{bound:.1f}" for bound in results.get("interval", ()))
                counts = [results[key] for key in _WORD_COUNTS]
                rows.append([name, f"{results['wer']:.2f}", interval, *counts])
    if rows:
        yield "<h2>Word error rate</h2>"
        yield from _table(["", "WER %", "95% interval", *map(str.capitalize, _WORD_COUNTS)], rows)


def training_section(log_file: Path) -> Iterator[str]:
    """Yield the learning curves in a training log, and how often max-change limited a step."""
    records = read_log(log_file)
    with blaming(log_file):
        curves = {"training": _curve(records, "train"), "held out": _curve(records, "held_out")}
        curves = {name: points for name, points in curves.items() if points}
        if curves:
            yield "<h2>Objective for each output frame</h2>"
            yield from chart_lines(curves, "step")
            yield from _max_change_table(records)


def _curve(records: Iterable[Record], event: str) -> Points:
    return [
        (record["step"], record["objective"])
        for record in records
        if record["event"] == event and record["objective"] is not None
    ]


def _max_change_table(records: Iterable[Record]) -> Iterator[str]:
    limited_steps = Counter[str]()
    total_steps = 0
    for record in records:
        if record["event"] == "train":
            # Each is a share of the steps since the record before.
            shares = {"All together": record["global_max_change"], **record["max_change"]}
            for name, share in shares.items():
                limited_steps[name] += share * (record["step"] - total_steps)
            total_steps = record["step"]
    yield "<h2>Steps on which max-change acted</h2><table>"
    for name, steps in limited_steps.items():
        if steps:
            share = steps / total_steps
            yield f"<tr><td>{escape(name)}</td><td>{share:.1%}</td>"
            yield f'<td><meter value="{share:.3f}"></meter></td></tr>'
    never_limited = sum(steps == 0 for steps in limited_steps.values())
    yield f"</table><p>It never acted on {never_limited} others.</p>"


def errors_section(details_file: Path) -> Iterator[str]:
    """Yield the commonest errors, the speakers with the most, and the utterances that have any."""
    details = read_record(details_file)
    if not details:
        return
    with blaming(details_file):
        if details["version"] > DETAILS_VERSION:
            raise InputError("a newer nnetbuild wrote details.json; upgrade to read it")
        yield '<h2>Errors</h2><div class="beside">'
        yield from _commonest_errors_table(details)
        yield from _speakers_table(details)
        wrong = list(details["aligned_errors"].items())
        yield f"</div><details><summary>{len(wrong)} utterances have errors</summary>"
        for key, pairs in wrong[:_MOST_UTTERANCES]:
            words = " ".join(_marked_word(said, heard) for said, heard in pairs)
            yield f"<p><b>{escape(key)}</b> {words}</p>"
        yield "</details>"


def transcripts_section(alignments: Path) -> Iterator[str]:
    """Yield the training transcripts that fit their audio least, from an alignment directory."""
    table = read_scores(alignments)
    scores = list(islice(table, _MOST_UTTERANCES))
    if not scores:
        return
    wrong = sum(1 for _ in takewhile(attrgetter("looks_wrong"), chain(scores, table)))
    total = sum(block.count("\n") for block in read_blocks(alignments / SCORES_FILE)) - 1
    yield "<h2>Transcripts to check</h2>"
    yield f"<p>{wrong} of {total} training transcripts look wrong. These fit least:</p>"
    rows = [
        (utterance, f"{score:.2f}", f"{worst:.2f}", f"{start:.1f}", transcript)
        for utterance, score, worst, start, transcript in scores
    ]
    headings = ["Utterance", "Score", "Worst second", "At (s)", "Transcript"]
    yield from _table(headings, rows[: max(wrong, _FEWEST_TRANSCRIPTS)])


def _commonest_errors_table(details: Record) -> Iterator[str]:
    commonest = details["commonest_errors"][:_MOST_ROWS]
    rows = [(said or "-", heard or "-", times) for said, heard, times in commonest]
    return _table(["Said", "Recognised", "Times"], rows)


def _speakers_table(details: Record) -> Iterator[str]:
    scores = details["speakers"]
    worst = sorted(scores, key=lambda speaker: -scores[speaker]["errors"])[:_MOST_ROWS]
    rows = [(name, f"{scores[name]['wer']:.1f}", scores[name]["words"]) for name in worst]
    return _table(["Speakers with most errors", "WER %", "Words"], rows)


def _marked_word(said: str, heard: str) -> str:
    if said == heard:
        return escape(said)
    return f"<del>{escape(said)}</del> <ins>{escape(heard)}</ins>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    heading_cells = "".join(f"<th>{heading}</th>" for heading in headings)
    yield f"<table><tr>{heading_cells}</tr>"
    for row in rows:
        cells = "".join(f"<td>{escape(str(cell))}</td>" for cell in row)
        yield f"<tr>{cells}</tr>"
    yield "</table>"

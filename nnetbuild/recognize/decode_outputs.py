"""What `decode` writes beside its text: lattices, n-best lists, word times and a sweep."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from nnetbuild.io.atomic import write_lines
from nnetbuild.io.streams import open_output
from nnetbuild.io.timed_text import Word, ctm_lines
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.scoring import Transcripts, score
from nnetbuild.search.settings import OutputSettings, ScoreSettings

_FILES = {"lattices": "lat.1.gz", "nbest": "nbest.jsonl", "ctm": "ctm"}
_SWEEP_FILE = "sweep.tsv"
_WEIGHTS = (0.5, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7)  # Times the language model's weight in decoding.
_PENALTIES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # Added to that in decoding.

_Setting = tuple[float, float]


class Decoded(NamedTuple):
    words: list[str]
    is_complete: bool
    lattice: bytes = b""
    sentences: Sequence[tuple[list[str], float]] = ()
    timed: Sequence[Word] = ()
    swept: Sequence[tuple[_Setting, list[str]]] = ()


def described(
    hypothesis: Hypothesis, recognizer: Recognizer, wanted: OutputSettings, frame_seconds: float
) -> Decoded:
    result = Decoded(recognizer.spell(hypothesis.words), hypothesis.is_complete)
    if (lattice := hypothesis.lattice) is None:
        return result
    scale, penalty = recognizer.acoustic_scale, recognizer.settings.word_ins_penalty
    sentences = lattice.best(lattice.costs(scale), wanted.nbest) if wanted.nbest else []
    swept = [
        (
            (scale / weight, penalty + more),
            recognizer.spell(lattice.best(lattice.costs(scale / weight, more), 1)[0][0]),
        )
        for weight in _WEIGHTS * wanted.sweep
        for more in _PENALTIES
    ]
    return result._replace(
        lattice=lattice.to_bytes() if wanted.lattices else b"",
        sentences=[(recognizer.spell(words), cost) for words, cost in sentences],
        timed=recognizer.timed(hypothesis, frame_seconds) if wanted.ctm else (),
        swept=swept,
    )


class OutputFiles:
    def __init__(self, directory: Path, wanted: OutputSettings, stack: ExitStack) -> None:
        self._directory = directory
        self._streams = {
            kind: stack.enter_context(open_output(str(directory / name)))
            for kind, name in _FILES.items()
            if getattr(wanted, kind)
        }
        self._swept: dict[_Setting, dict[str, list[str]]] = defaultdict(dict)

    def add(self, key: str, decoded: Decoded) -> None:
        if decoded.lattice:
            self._streams["lattices"].write(f"{key} ".encode() + decoded.lattice)
        for rank, (words, cost) in enumerate(decoded.sentences, 1):
            record = {"id": key, "rank": rank, "text": " ".join(words), "cost": round(cost, 3)}
            self._streams["nbest"].write(f"{json.dumps(record, ensure_ascii=False)}\n".encode())
        for line in ctm_lines(key, decoded.timed):
            self._streams["ctm"].write(f"{line}\n".encode())
        for setting, words in decoded.swept:
            self._swept[setting][key] = words

    def finish(self, references: Transcripts, scoring: ScoreSettings) -> None:
        """Also remove what an earlier run wrote, which would no longer match the text."""
        for kind in _FILES.keys() - self._streams.keys():
            (self._directory / _FILES[kind]).unlink(missing_ok=True)
        (self._directory / _SWEEP_FILE).unlink(missing_ok=True)
        rows = [
            f"{scale:.4g}\t{penalty:g}\t{score(references, hypotheses, scoring).wer:.2f}"
            for (scale, penalty), hypotheses in self._swept.items()
        ]
        if rows:
            write_lines(
                self._directory / _SWEEP_FILE, ["acoustic_scale\tword_ins_penalty\twer", *rows]
            )


@contextmanager
def output_files(directory: Path, wanted: OutputSettings) -> Iterator[OutputFiles]:
    with ExitStack() as stack:
        yield OutputFiles(directory, wanted, stack)

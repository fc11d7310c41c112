"""What `decode` writes beside its text: lattices, n-best lists, word times and a sweep."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.placements import Placement
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.streams import open_output
from nnetbuild.io.timed_text import Word
from nnetbuild.recognize.ctm_file import writing_ctm
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.lattice import Lattice
from nnetbuild.search.scoring import Transcripts, score
from nnetbuild.search.settings import OutputSettings, ScoreSettings
from nnetbuild.search.word_lattice import WordLattice

_FILE_OF_SETTING = {"lattices": "lat.1.gz", "nbest": "nbest.jsonl"}
_CTM_FILE = "ctm"
_SWEEP_FILE = "sweep.tsv"
_LM_WEIGHT_FACTORS = (0.5, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7)  # Times the weight in decoding.
_ADDED_PENALTIES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # On top of the word penalty in decoding.


class SweepPoint(NamedTuple):
    """One pair of settings that a sweep tries."""

    acoustic_scale: float
    word_ins_penalty: float


class Sentence(NamedTuple):
    """An entry of an n-best list."""

    words: list[str]
    cost: float


class Decoded(NamedTuple):
    """What a worker found for one utterance. Outputs that were not asked for are empty."""

    words: list[str]
    is_complete: bool
    lattice: bytes = b""
    sentences: Sequence[Sentence] = ()
    timed_words: Sequence[Word] = ()
    sweep: Sequence[tuple[SweepPoint, list[str]]] = ()


def describe(
    hypothesis: Hypothesis,
    word_lattice: WordLattice | None,
    recognizer: Recognizer,
    wanted: OutputSettings,
    frame_seconds: float,
) -> Decoded:
    """Return a hypothesis's words, with the further outputs that are wanted from its lattice.

    `word_lattice` is the one to write, if lattices are wanted.
    """
    words = recognizer.spell(hypothesis.words)
    lattice = hypothesis.lattice
    if lattice is None:
        return Decoded(words, hypothesis.is_complete)
    return Decoded(
        words,
        hypothesis.is_complete,
        lattice=word_lattice.to_bytes() if word_lattice and wanted.lattices else b"",
        sentences=_best_sentences(lattice, recognizer, wanted.nbest) if wanted.nbest else (),
        timed_words=recognizer.timed_words(hypothesis, frame_seconds) if wanted.ctm else (),
        sweep=list(_sweep(lattice, recognizer)) if wanted.sweep else (),
    )


def _best_sentences(lattice: Lattice, recognizer: Recognizer, count: int) -> list[Sentence]:
    paths = lattice.best(lattice.costs(recognizer.acoustic_scale), count)
    return [Sentence(recognizer.spell(labels), cost) for labels, cost in paths]


def _sweep(lattice: Lattice, recognizer: Recognizer) -> Iterator[tuple[SweepPoint, list[str]]]:
    """Yield each point of the sweep with the lattice's best words there."""
    for factor, added_penalty in product(_LM_WEIGHT_FACTORS, _ADDED_PENALTIES):
        scale = recognizer.acoustic_scale / factor
        labels, _ = lattice.best(lattice.costs(scale, added_penalty), 1)[0]
        point = SweepPoint(scale, recognizer.settings.word_ins_penalty + added_penalty)
        yield point, recognizer.spell(labels)


class OutputFiles:
    """The open files of the further outputs. They appear when `stack` closes without an error."""

    def __init__(
        self,
        directory: Path,
        wanted: OutputSettings,
        stack: ExitStack,
        placements: Mapping[str, Placement] | None,
    ) -> None:
        self._directory = directory
        self._streams = {
            setting: stack.enter_context(open_output(directory / name))
            for setting, name in _FILE_OF_SETTING.items()
            if getattr(wanted, setting)
        }
        self._add_words = None
        if wanted.ctm:
            self._add_words = stack.enter_context(writing_ctm(directory / _CTM_FILE, placements))
        self._hypotheses_at: dict[SweepPoint, dict[str, list[str]]] = defaultdict(dict)

    def add(self, key: str, decoded: Decoded) -> None:
        """Write the outputs of the utterance with this id."""
        if decoded.lattice:
            self._streams["lattices"].write(f"{key} ".encode() + decoded.lattice)
        for rank, (words, cost) in enumerate(decoded.sentences, 1):
            record = {"id": key, "rank": rank, "text": " ".join(words), "cost": round(cost, 3)}
            self._streams["nbest"].write(f"{json.dumps(record, ensure_ascii=False)}\n".encode())
        if self._add_words:
            self._add_words(key, decoded.timed_words)
        for point, words in decoded.sweep:
            self._hypotheses_at[point][key] = words

    def finish(self, references: Transcripts, scoring: ScoreSettings) -> None:
        """Score the sweep, and remove an earlier run's outputs, which would not match the text."""
        for setting in _FILE_OF_SETTING.keys() - self._streams.keys():
            (self._directory / _FILE_OF_SETTING[setting]).unlink(missing_ok=True)
        if not self._add_words:
            (self._directory / _CTM_FILE).unlink(missing_ok=True)
        sweep_file = self._directory / _SWEEP_FILE
        sweep_file.unlink(missing_ok=True)
        if not self._hypotheses_at:
            return
        lines = ["acoustic_scale\tword_ins_penalty\twer"]
        for point, hypotheses in self._hypotheses_at.items():
            wer = score(references, hypotheses, scoring).wer
            lines.append(f"{point.acoustic_scale:.4g}\t{point.word_ins_penalty:g}\t{wer:.2f}")
        write_lines(sweep_file, lines)

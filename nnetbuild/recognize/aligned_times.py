"""Forced alignments in seconds: as CTM, and as TextGrids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from nnetbuild.data.corpus import Utterance
from nnetbuild.data.placements import Placement
from nnetbuild.data.shards.index import member_stem
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.timed_text import Word, textgrid_lines
from nnetbuild.model_dir.directory import read_names
from nnetbuild.recognize.ctm_file import AddWords, writing_ctm
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.settings import TimeFormats
from nnetbuild.search.word_times import spans_by_marks, spans_by_pronunciations

_POSITION_MARKS = ("_B", "_I", "_E", "_S")
_TIERS = ("words", "phones")


@dataclass(frozen=True)
class PathTimes:
    """Finds when the words and the phones of an alignment are said."""

    lang: Lang
    transitions: TransitionModel
    frame_seconds: float

    def tiers(self, transcript: Sequence[str], path: Hypothesis) -> dict[str, list[Word]]:
        """Return the words and the phones, each under its name in `_TIERS`."""
        word_spans = spans_by_marks(path, self.transitions, self._phone_names)
        if word_spans is None:
            word_spans = spans_by_pronunciations(
                path, self.transitions, self._pronunciations, self.lang.silence
            )
        phones, bounds = Segments.of(path.alignment, self.transitions)
        return {
            "words": self._timed(transcript, word_spans),
            "phones": self._timed(map(self._plain_name, phones), pairwise(bounds.tolist())),
        }

    @cached_property
    def _phone_names(self) -> dict[int, str]:
        return read_names(self.lang.phones_file) if self.lang.phones_file.exists() else {}

    @cached_property
    def _pronunciations(self) -> dict[int, list[list[int]]]:
        return self.lang.pronunciations()

    def _timed(self, texts: Iterable[str], spans: Iterable[tuple[int, int]]) -> list[Word]:
        return [
            Word(text, start * self.frame_seconds, end * self.frame_seconds)
            for text, (start, end) in zip(texts, spans, strict=True)
        ]

    def _plain_name(self, phone: int) -> str:
        """Return a phone's name without the mark of its position in the word."""
        name = self._phone_names.get(phone, str(phone))
        return name[:-2] if name.endswith(_POSITION_MARKS) else name


@dataclass(frozen=True)
class AlignedTimes:
    """Writes the times of each aligned utterance's words and phones."""

    times: PathTimes
    ctm_files: Mapping[str, AddWords]  # By tier.
    textgrid_folder: Path | None

    def add(self, utterance: Utterance, path: Hypothesis) -> None:
        """Write the times that follow from an utterance's path."""
        if not self.ctm_files and not self.textgrid_folder:
            return
        tiers = self.times.tiers(utterance.transcript, path)
        for tier, add_words in self.ctm_files.items():
            add_words(utterance.id, tiers[tier])
        if self.textgrid_folder:
            target = self.textgrid_folder / f"{member_stem(utterance.id)}.TextGrid"
            seconds = len(path.alignment) * self.times.frame_seconds
            write_lines(target, textgrid_lines(tiers, seconds))


@contextmanager
def writing_times(
    directory: Path,
    formats: TimeFormats,
    placements: Mapping[str, Placement] | None,
    times: PathTimes,
) -> Iterator[AlignedTimes]:
    """Yield a writer of times. The CTM files appear when the block succeeds."""
    with ExitStack() as stack:
        ctm_files = {
            tier: stack.enter_context(writing_ctm(directory / f"{tier}.ctm", placements))
            for tier in _TIERS
            if formats.ctm
        }
        yield AlignedTimes(times, ctm_files, directory / "textgrids" if formats.textgrid else None)

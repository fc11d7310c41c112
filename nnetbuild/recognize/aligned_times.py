"""Forced alignments in seconds: as CTM, and as TextGrids."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from nnetbuild.data.corpus import Utterance
from nnetbuild.data.shards.index import member_stem
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.timed_text import Word, ctm_lines, textgrid_lines
from nnetbuild.model_dir.directory import read_names
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.word_times import spans_by_phones

_POSITION_MARKS = ("_B", "_I", "_E", "_S")
_TIERS = ("words", "phones")


@dataclass(frozen=True, kw_only=True)
class TimeFormats:
    """Which files of times to write beside the alignments."""

    ctm: bool = False
    textgrid: bool = False


@dataclass(frozen=True, kw_only=True)
class AlignedTimes:
    """Writes the times of each aligned utterance's words and phones."""

    ctm_files: Mapping[str, BinaryIO]  # By tier.
    textgrid_folder: Path | None
    transitions: TransitionModel
    phone_names: Mapping[int, str]
    frame_seconds: float

    def add(self, utterance: Utterance, path: Hypothesis) -> None:
        """Write the times that follow from an utterance's path."""
        if not self.ctm_files and not self.textgrid_folder:
            return
        word_spans = spans_by_phones(path, self.transitions, self.phone_names)
        phones, bounds = Segments.of(path.alignment, self.transitions)
        tiers = {
            "words": self._timed(utterance.transcript, word_spans),
            "phones": self._timed(map(self._plain_name, phones), pairwise(bounds.tolist())),
        }
        for tier, file in self.ctm_files.items():
            file.writelines(f"{line}\n".encode() for line in ctm_lines(utterance.id, tiers[tier]))
        if self.textgrid_folder:
            target = self.textgrid_folder / f"{member_stem(utterance.id)}.TextGrid"
            write_lines(target, textgrid_lines(tiers, len(path.alignment) * self.frame_seconds))

    def _timed(self, texts: Iterable[str], spans: Iterable[tuple[int, int]]) -> list[Word]:
        return [
            Word(text, start * self.frame_seconds, end * self.frame_seconds)
            for text, (start, end) in zip(texts, spans, strict=True)
        ]

    def _plain_name(self, phone: int) -> str:
        """Return a phone's name without the mark of its position in the word."""
        name = self.phone_names.get(phone, str(phone))
        return name[:-2] if name.endswith(_POSITION_MARKS) else name


@contextmanager
def writing_times(
    directory: Path,
    formats: TimeFormats,
    lang: Lang,
    transitions: TransitionModel,
    frame_seconds: float,
) -> Iterator[AlignedTimes]:
    """Yield a writer of times. The CTM files appear when the block succeeds."""
    with ExitStack() as stack:
        ctm_files = {}
        if formats.ctm:
            for tier in _TIERS:
                ctm_files[tier] = stack.enter_context(atomic_write(directory / f"{tier}.ctm"))
        yield AlignedTimes(
            ctm_files=ctm_files,
            textgrid_folder=directory / "textgrids" if formats.textgrid else None,
            transitions=transitions,
            phone_names=read_names(lang.phones_file) if lang.phones_file.exists() else {},
            frame_seconds=frame_seconds,
        )

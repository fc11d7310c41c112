"""Forced alignments in seconds: as CTM, and as TextGrids."""

from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nnetbuild.data.corpus import Utterance
from nnetbuild.data.shards.index import member_stem
from nnetbuild.hmm.context import Segments
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.timed_text import Word, ctm_lines, textgrid_lines
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.word_times import phone_names, spans_by_phones

_POSITIONS = ("_B", "_I", "_E", "_S")


class TimeFormats(NamedTuple):
    ctm: bool = False
    textgrid: bool = False


class AlignedTimes:
    def __init__(
        self,
        directory: Path,
        formats: TimeFormats,
        lang: Path,
        transitions: TransitionModel,
        frame_seconds: float,
        stack: ExitStack,
    ) -> None:
        self._directory, self._formats = directory, formats
        self._transitions, self._seconds, self._names = (
            transitions,
            frame_seconds,
            phone_names(lang),
        )
        tiers = ("words", "phones") if formats.ctm else ()
        self._files = {t: stack.enter_context(atomic_write(directory / f"{t}.ctm")) for t in tiers}

    def add(self, utterance: Utterance, path: Hypothesis) -> None:
        if not any(self._formats):
            return
        phones, bounds = Segments.of(path.alignment, self._transitions)
        names = (self._names.get(phone, str(phone)) for phone in phones)
        plain = [name[:-2] if name.endswith(_POSITIONS) else name for name in names]
        words = zip(
            utterance.transcript, spans_by_phones(path, self._transitions, self._names), strict=True
        )
        rows = {"words": words, "phones": zip(plain, pairwise(bounds.tolist()), strict=True)}
        tiers = {
            tier: [
                Word(text, start * self._seconds, end * self._seconds) for text, (start, end) in own
            ]
            for tier, own in rows.items()
        }
        for tier, file in self._files.items():
            file.writelines(f"{line}\n".encode() for line in ctm_lines(utterance.id, tiers[tier]))
        if self._formats.textgrid:
            target = self._directory / "textgrids" / f"{member_stem(utterance.id)}.TextGrid"
            write_lines(target, textgrid_lines(tiers, len(path.alignment) * self._seconds))

"""Following a text through a recording's scores, a block at a time."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.graph.any_sound import AnySound
from nnetbuild.hmm.context import Hmms
from nnetbuild.recognize.aligner import forced_search_settings
from nnetbuild.recognize.fit import Scale, pdfs_of_phones
from nnetbuild.search.decoder import Decoder
from nnetbuild.segment.text_graph import HUB, Spellings, cost_of_a_jump, text_graph

_BEAM_BEYOND_A_JUMP = 1.0  # With more, every word of the text would be tried all the time.
_FIT_OF_ANY_SOUND = 0.35  # Well below that of right words, even for a weak model.
_FIT_OF_QUIET = 0.7


class Match(NamedTuple):
    """What the best path makes of each frame. All arrays are (frames,).

    The score of a stretch is the sum of its `gains` over that of its `ranges`, as in `Scale`.
    """

    labels: Array  # As in `text_graph`.
    is_quiet: Array  # Whether it sounds like a pause, whatever the path says.
    gains: Array
    ranges: Array


class _Block(NamedTuple):
    first_frame: int
    scores: Array  # With a last column for any sound.
    scale: Scale


class Matcher:
    """Finds where in a recording the words of a text are said, if they are said at all."""

    def __init__(self, hmms: Hmms, pause: int) -> None:
        self._hmms = hmms
        self._pause = pause
        self._all_pdfs = np.arange(hmms.transitions.num_pdfs)
        self._pause_pdfs = pdfs_of_phones(hmms.transitions, [pause])
        self._any_sound = AnySound(hmms.transitions, pause)

    def __call__(self, words: Sequence[Spellings], blocks: Iterable[Array]) -> Match:
        """Return the match of one or more words with log likelihoods, (frames, pdfs).

        No more than two blocks are held: by the end of the next, the path through one is settled.
        """
        any_sound = self._any_sound
        graph = text_graph(words, self._hmms, self._pause, any_sound)
        settings = forced_search_settings(self._hmms.transitions)
        decoder = Decoder(graph, any_sound.transitions, settings, any_sound.costs)
        search = decoder.start(cost_of_a_jump(len(words)) + _BEAM_BEYOND_A_JUMP)

        unsettled: deque[_Block] = deque()
        is_quiet, settled = [np.zeros(0, bool)], [np.zeros((2, 0), np.float32)]
        num_frames = 0
        for scores in blocks:
            scale = Scale.of(scores, self._all_pdfs)
            as_pause = scores[:, self._pause_pdfs].max(1)
            is_quiet.append(as_pause >= scale.level(_FIT_OF_QUIET))
            as_any_sound = np.maximum(as_pause, scale.level(_FIT_OF_ANY_SOUND))
            unsettled.append(_Block(num_frames, np.column_stack([scores, as_any_sound]), scale))
            search.advance(unsettled[-1].scores)
            num_frames += len(scores)
            if len(unsettled) > 1:
                settled.append(self._measured(unsettled.popleft(), search.partial().alignment))
        path = search.finish()
        settled += [self._measured(block, path.alignment) for block in unsettled]
        lengths = np.diff([0, *path.word_frames, num_frames])
        gains, ranges = np.concatenate(settled, axis=1)
        return Match(
            np.repeat([HUB, *path.words], lengths), np.concatenate(is_quiet), gains, ranges
        )

    def _measured(self, block: _Block, alignment: Array) -> Array:
        """Return the gains and the ranges of a path in a block, (2, frames)."""
        frames = np.arange(len(block.scores))
        labels = alignment[block.first_frame + frames]
        own = block.scores[frames, self._any_sound.transitions.pdf_of[labels]]
        own = np.where(labels == self._any_sound.label, block.scale.best, own)  # It is not judged.
        return np.stack(block.scale.gains_and_ranges(own))

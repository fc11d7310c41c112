"""Features paired with their labels, all checked before the first step."""

import hashlib
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nnetbuild.data.chunks import Chunker
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.ivectors import Ivectors, Track
from nnetbuild.data.masking import Masking
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.data.subsampling import subsampling_in
from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Array, Reader
from nnetbuild.io.tables import read_archive
from nnetbuild.progress import tracked
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_LABEL = np.dtype("<i4")
_MOST_HELD_OUT = 300
_FEWEST_SPEAKERS = 10  # With fewer, whole speakers are too much to spare.


@dataclass(frozen=True, slots=True)
class Example:
    utterance: Utterance
    length: int  # In labels.
    offset: int  # Of its labels in the scratch file.


class Examples:
    """The labels wait in a scratch file, since gzipped archives cannot be read out of order."""

    def __init__(
        self,
        corpus: Corpus,
        features: FeatureReader,
        ali: Path,
        transitions: TransitionModel,
        scratch: BinaryIO,
        ivectors: Ivectors,
    ) -> None:
        self.ivectors, self.subsampling = ivectors, subsampling_in(ali)
        self._features, self._scratch = features, scratch
        self.transition_counts = np.zeros(transitions.num_ids + 1)
        found = self._store_alignments(corpus, ali, transitions)
        self.pdf_counts = np.bincount(
            transitions.pdf_of, self.transition_counts, transitions.num_pdfs
        )
        self.all = [found[u.id] for u in corpus.utterances if u.id in found]
        if not self.all:
            first = quoted(corpus.utterances[0].id)
            raise InputError(
                f"no utterance of {corpus.path}, such as {first}, is aligned here", ali
            )
        if missing := [u.id for u in corpus.utterances if u.id not in found]:
            log.warning(
                "%d of %d utterances have no alignment, and are left out: %s",
                *(len(missing), len(corpus.utterances), some_of(missing)),
            )
        self.digest = self._check_lengths(ali)

    def load(self, example: Example) -> tuple[Array, Array]:
        labels = os.pread(self._scratch.fileno(), example.length * _LABEL.itemsize, example.offset)
        return self._features(example.utterance), np.frombuffer(labels, _LABEL)

    def track(self, example: Example) -> Track:
        utterance = example.utterance
        return self.ivectors.track(utterance.id, example.length, utterance.speaker)

    def whole(self, example: Example) -> tuple[Array, Array, dict[str, Array]]:
        """With the further inputs that decoding would give it."""
        (features, labels), utterance = self.load(example), example.utterance
        return (
            features,
            labels,
            self.ivectors.inputs(utterance.id, len(features), utterance.speaker),
        )

    def _store_alignments(
        self, corpus: Corpus, ali: Path, transitions: TransitionModel
    ) -> dict[str, Example]:
        utterances = {utterance.id: utterance for utterance in corpus.utterances}
        archives = sorted(ali.glob("ali.*.gz"))
        if not archives:
            raise InputError("there is no ali.*.gz here", ali)
        found: dict[str, Example] = {}
        for archive in archives:
            for key, labels in read_archive(str(archive), Reader.integers):
                if key not in utterances or not len(labels):
                    continue
                if key in found:
                    raise InputError(
                        f"utterance {quoted(key)} is in an earlier archive too", archive
                    )
                outside = labels[(labels < 1) | (labels > transitions.num_ids)]
                if len(outside):
                    raise InputError(
                        f"utterance {quoted(key)} has the label {outside[0]}, but the "
                        f"transition-ids of final.mdl run from 1 to {transitions.num_ids}",
                        archive,
                    )
                found[key] = Example(utterances[key], len(labels), self._scratch.tell())
                self._scratch.write(transitions.pdf_of[labels].astype(_LABEL).tobytes())
                np.add.at(self.transition_counts, labels, 1)
        self._scratch.flush()
        return found

    def _check_lengths(self, ali: Path) -> str:
        """Read everything once, and return a digest by which a resumed run knows its data."""
        digest = hashlib.sha256()
        for example in tracked(self.all, "checking", len(self.all)):
            features, labels = self.load(example)
            if -(-len(features) // self.subsampling) != len(labels):
                factor = self.subsampling
                rate = f" at a frame_subsampling_factor of {factor}" if factor > 1 else ""
                raise InputError(
                    f"{example.utterance.subject} has {len(features)} frames, but its alignment "
                    f"in {ali} has {len(labels)}{rate}; align these features, at this frame rate",
                    example.utterance.place,
                )
            digest.update(example.utterance.id.encode() + features.tobytes() + labels.tobytes())
            if self.ivectors:
                utterance = example.utterance
                with located(utterance.place, utterance.subject):
                    track = self.ivectors.track(utterance.id, len(features), utterance.speaker)
                digest.update(track.rows.tobytes() + str(track.period).encode())
        return digest.hexdigest()


def chunker_of(
    examples: Examples, chosen: Sequence[Example], settings: TrainSettings, context: tuple[int, int]
) -> Chunker:
    stride = settings.label_stride
    return Chunker(
        [example.length for example in chosen],
        lambda index: examples.load(chosen[index]),
        -(-settings.chunk_width // (stride * examples.subsampling)) * stride,
        stride,
        context,
        settings.minibatch_size,
        Masking(settings.frequency_mask, settings.time_mask),
        examples.subsampling,
        (lambda index: examples.track(chosen[index])) if examples.ivectors else None,
        (settings.chunk_left_context, settings.chunk_right_context),
    )


def hold_out(examples: Sequence[Example], fraction: float) -> tuple[list[Example], list[Example]]:
    """Split into training and held-out examples, the same way for every seed.

    Perturbed copies of a held-out utterance are in neither.
    """
    by_id = {example.utterance.id: example for example in examples}
    originals = {
        key: by_id[key].utterance.speaker if key in by_id else key
        for key in (example.utterance.copy_of or example.utterance.id for example in examples)
    }
    by_speaker = len(set(originals.values())) >= _FEWEST_SPEAKERS
    groups = defaultdict(list)
    for key, speaker in originals.items():
        groups[speaker if by_speaker else key].append(key)

    wanted, chosen = min(fraction * len(originals), _MOST_HELD_OUT), set[str]()
    for name in sorted(groups, key=lambda name: (zlib.crc32(name.encode()), name))[:-1]:
        if len(chosen) >= wanted:
            break
        if len(groups[name]) <= 3 * wanted + 1:
            chosen.update(groups[name])
    training, held_out = [], {}
    for example in examples:
        utterance = example.utterance
        original = utterance.copy_of or utterance.id
        if original not in chosen:
            training.append(example)
        elif original not in held_out or not utterance.copy_of:
            held_out[original] = example
    return training, list(held_out.values())

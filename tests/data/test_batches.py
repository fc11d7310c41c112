"""Cutting utterances into minibatches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.batches import NO_LABEL, ChunkShape, Division, LoadedUtterance, UtterancePool
from nnetbuild.data.buckets import Bucketer
from nnetbuild.data.chunks import Chunker
from nnetbuild.data.masking import Masking
from nnetbuild.features.ivector.tables import Track

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=12)
NO_TARGET = np.zeros(0, int)


def counting_pool(lengths, subsampling=1):
    """Each output frame's features, label and target are its number in the corpus."""
    starts = np.cumsum([0, *lengths])

    def load(index):
        numbers = np.arange(starts[index], starts[index + 1])
        features = numbers.repeat(subsampling)[:, None].astype(np.float32)
        return LoadedUtterance(features, labels=numbers, target=numbers)

    return UtterancePool(lengths, load)


def counting_chunker(lengths, width, stride=1, batch_size=3, **options):
    shape = ChunkShape(width=width, label_stride=stride, context=(2, 1))
    return Chunker(counting_pool(lengths), shape, batch_size, **options)


def counting_bucketer(lengths, width, batch_size=3, **options):
    shape = ChunkShape(width=width, subsampling=3, context=(3, 0))
    return Bucketer(counting_pool(lengths, subsampling=3), shape, batch_size, **options)


@given(LENGTHS, st.integers(1, 20), st.integers(1, 5))
def test_an_epoch_labels_every_frame_once(lengths, width, batch_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnetbuild.data.batches.BUFFER_FRAMES", 100)
        batches = list(counting_chunker(lengths, width, 1, batch_size).epoch(0, 0))
    labels = np.concatenate([batch.labels for batch in batches])
    centres = np.concatenate([batch.features[:, 2:-1, 0] for batch in batches])
    assert sorted(labels[labels != NO_LABEL]) == list(range(sum(lengths)))
    assert np.array_equal(centres[labels != NO_LABEL], labels[labels != NO_LABEL])
    assert sum(batch.frames for batch in batches) == sum(lengths)


@given(LENGTHS, st.integers(0, 6), st.sampled_from([1, 3]))
def test_skipping_minibatches_changes_no_later_one(lengths, skip, stride):
    chunker = counting_chunker(lengths, 6, stride, masking=Masking(1, 3))
    later = [step.batches[0] for step in chunker.steps(1, 2, 3 * skip, Division(3))]
    np.testing.assert_equal(later, list(chunker.epoch(1, 2))[skip:])


def test_memory_holds_only_a_buffer_of_utterances(monkeypatch):
    monkeypatch.setattr("nnetbuild.data.batches.BUFFER_FRAMES", 200)
    alive = set()
    peak = 0

    class Tracked(np.ndarray):
        def __del__(self):
            alive.discard(id(self))

    def load(_):
        features = np.zeros((20, 1), np.float32).view(Tracked)
        alive.add(id(features))
        return LoadedUtterance(features, np.zeros(20, int), NO_TARGET)

    for _ in Chunker(UtterancePool([20] * 500, load), ChunkShape(width=8), 4).epoch(0, 0):
        peak = max(peak, len(alive))
    assert 5 < peak < 25


def test_a_chunk_gets_its_middle_ivector_and_every_third_frame():
    frames = np.arange(100, dtype=np.float32)[:, None]
    utterance = LoadedUtterance(frames, np.arange(34), NO_TARGET, ivector_at=Track(frames, 1).at)
    shape = ChunkShape(width=4, subsampling=3, context=(2, 1))
    (batch,) = Chunker(UtterancePool([34], lambda _: utterance), shape, 9).epoch(0, 0)
    labelled = batch.labels != NO_LABEL
    centres = batch.features[:, 2:-1:3, 0]
    assert sorted(batch.labels[labelled]) == list(range(34))
    assert np.array_equal(centres[labelled], 3 * batch.labels[labelled])
    assert np.abs(batch.ivectors[:, 0] - (centres[:, 0] + 6)).max() <= 1
    assert batch.frames == 100


@given(LENGTHS, st.integers(0, 20), st.integers(1, 5))
def test_an_epoch_holds_every_frame_once(lengths, width, batch_size):
    bucketer = counting_bucketer(lengths, width, batch_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnetbuild.data.batches.BUFFER_FRAMES", 200)
        batches = list(bucketer.epoch(0, 0))
    assert len(batches) == -(-bucketer.chunks_per_epoch // batch_size)
    assert sum(batch.frames for batch in batches) == 3 * sum(lengths)
    seen = []
    for batch in batches:
        chunks = zip(batch.features, batch.labels, batch.spans, strict=True)
        for features, labels, (target, start, length) in chunks:
            assert length <= (width or length)
            assert labels[labels != NO_LABEL].tolist() == target[start : start + length].tolist()
            assert set(labels[:length] - features[3::3, 0][:length]) <= {0, 1}
            seen += labels[:length].tolist()
    assert sorted(seen) == list(range(sum(lengths)))


@given(LENGTHS, st.integers(0, 4))
def test_skipping_buckets_changes_no_later_one(lengths, skip):
    bucketer = counting_bucketer(lengths, 0, masking=Masking(1, 3, 2, 0.5))
    later = [step.batches[0] for step in bucketer.steps(1, 2, 3 * skip, Division(3))]
    np.testing.assert_equal(later, list(bucketer.epoch(1, 2))[skip:])


def test_buckets_waste_little_and_may_start_with_the_shortest():
    lengths = np.random.default_rng(0).integers(20, 400, 800).tolist()
    bucketer = counting_bucketer(lengths, 0, 16, shortest_first=True)
    first, second = ([batch.labels.size for batch in bucketer.epoch(0, n)] for n in (0, 1))
    assert all((b.labels != NO_LABEL).all() for b in bucketer.for_statistics().epoch(0, 1))
    assert sum(second) < 1.2 * sum(lengths)
    assert np.corrcoef(range(50), first)[0, 1] > 0.95 > 0.5 > np.corrcoef(range(50), second)[0, 1]


def test_a_warp_moves_filters_by_no_more_than_its_limit():
    ramps = np.tile(np.arange(20, dtype=np.float32), (50, 2, 1))
    Masking(warp=1.5).apply(ramps, np.random.default_rng(0), 50, slice(None))
    assert 1 < abs(ramps - np.arange(20)).max() <= 1.5


def test_colouring_adds_one_smooth_curve_to_all_frames_of_a_chunk():
    chunks = np.zeros((200, 3, 40), np.float32)
    Masking(colouring=0.5).apply(chunks, np.random.default_rng(0), 200, slice(None))
    assert (chunks == chunks[:, :1]).all()
    assert 0.4 < chunks.mean(2).std() < 0.6
    assert np.diff(chunks).std() < 0.2 * chunks.std()


def test_gain_and_noise_have_the_decibels_asked_for():
    def decibels(log_filters):
        return 10 * np.log10(np.exp(log_filters).sum((1, 2)))

    clean = np.random.default_rng(0).normal(10, 2, (300, 20, 8))
    louder, noisy = clean.copy(), clean.copy()
    Masking(gain=12).apply(louder, np.random.default_rng(0), 300, slice(None))
    assert 11 < abs(decibels(louder) - decibels(clean)).max() <= 12
    Masking(lowest_snr=5).apply(noisy, np.random.default_rng(0), 300, slice(None))
    snrs = decibels(clean) - decibels(np.log(np.exp(noisy) - np.exp(clean)))
    assert 5 <= snrs.min() < 6
    assert 44 < snrs.max() <= 45

    part = clean[1::2].copy()
    Masking(lowest_snr=5).apply(part, np.random.default_rng(0), 300, slice(1, None, 2))
    np.testing.assert_array_equal(part, noisy[1::2])


def test_features_that_have_their_mean_are_masked_with_it():
    chunks = np.tile(np.float32([[9], [11]]), (20, 50, 8))
    masking = Masking(widest_band=4, longest_gap=10, has_mean=True)
    masking.apply(chunks, np.random.default_rng(0), 20, slice(None))
    assert set(chunks.flat) == {9, 10, 11}

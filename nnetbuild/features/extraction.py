"""Audio to a data directory of features."""

import logging
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import kaldi_native_fbank
import numpy as np
import soxr

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import TABLE_FILES, Corpus, Utterance, read_corpus
from nnetbuild.data.shards.sets import is_shard_set
from nnetbuild.errors import InputError, located
from nnetbuild.features.cmvn import cmvn_statistics
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.guards import OWN_DATA_MARK, refuse_if_present
from nnetbuild.io.tables import write_archive
from nnetbuild.parallel.team import spread
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

_SAMPLES_AT_ONCE = 1 << 20
_VOLUME_RANGE = (0.125, 2.0)
_UNPERTURBED = Perturbation()


class Extractor:
    def __init__(self, options: FeatureOptions) -> None:
        self._options = options
        is_mfcc = options.type == "mfcc"
        self._computer = (
            kaldi_native_fbank.OnlineMfcc if is_mfcc else kaldi_native_fbank.OnlineFbank
        )
        native = kaldi_native_fbank.MfccOptions() if is_mfcc else kaldi_native_fbank.FbankOptions()
        frame, mel = native.frame_opts, native.mel_opts
        frame.dither = 0  # The library's noise has no seed, so we add our own.
        frame.samp_freq, frame.preemph_coeff = (
            options.sample_frequency,
            options.preemphasis_coefficient,
        )
        frame.frame_length_ms, frame.frame_shift_ms = options.frame_length, options.frame_shift
        mel.num_bins = options.num_mel_bins
        same_names = (
            (frame, "remove_dc_offset window_type blackman_coeff round_to_power_of_two snip_edges"),
            (mel, "low_freq high_freq"),
            (native, "use_energy energy_floor raw_energy htk_compat"),
            (native, "use_log_fbank use_power num_ceps cepstral_lifter"),
        )
        for target, names in same_names:
            for name in names.split():
                if getattr(options, name) is not None:
                    setattr(target, name, getattr(options, name))
        self._native = native
        self._check_filters()

    def _check_filters(self) -> None:
        """The library ends the process if a mel filter holds no FFT bin."""
        options = self._options
        size = int(options.sample_frequency * 0.001 * options.frame_length)
        if options.round_to_power_of_two:
            size = 1 << (size - 1).bit_length()
        elif size % 2:
            raise InputError("a frame needs an even number of samples, or round-to-power-of-two")
        bins = np.log1p(np.arange(size // 2) * options.sample_frequency / size / 700)
        ends = np.log1p(np.array([options.low_freq, options.top_frequency]) / 700)
        edges = np.linspace(ends[0], ends[1], options.num_mel_bins + 2)
        if not ((bins > edges[:-2, None]) & (bins < edges[2:, None])).any(axis=1).all():
            raise InputError(
                f"num-mel-bins={options.num_mel_bins} is too many for this frame length"
            )

    def __call__(self, samples: Array, rate: int, key: str, speed: float = 1.0) -> Array:
        options, target = self._options, self._options.sample_frequency
        if rate != target and not (
            options.allow_downsample if rate > target else options.allow_upsample
        ):
            raise InputError(
                f"the audio is at {rate} Hz, and resampling to {target:g} is turned off"
            )
        if rate * speed != target:
            samples = soxr.resample(samples, rate * speed, target)
        if options.dither:
            noise = _generator(key).standard_normal(len(samples), np.float32)
            samples = samples + options.dither * noise
        computer = self._computer(self._native)
        for start in range(0, len(samples), _SAMPLES_AT_ONCE):  # As a list, each takes 32 bytes.
            computer.accept_waveform(target, samples[start : start + _SAMPLES_AT_ONCE].tolist())
        computer.input_finished()
        frames = [computer.get_frame(index) for index in range(computer.num_frames_ready)]
        return np.array(frames, np.float32)


def _generator(key: str, *seeds: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(key.encode()), *seeds])


class _CopyExtractor:
    def __init__(self, options: FeatureOptions, perturbs_volume: bool, seed: int) -> None:
        self._extractor, self._reader = Extractor(options), AudioReader()
        self._perturbs_volume, self._seed = perturbs_volume, seed

    def __call__(self, copy: tuple[Utterance, float]) -> Array:
        utterance, speed = copy
        with located(utterance.place, utterance.subject):
            if utterance.audio is None:
                raise InputError("there is no audio to compute features from; add wav.scp")
            samples, rate = self._reader.read(utterance.audio)
            if self._perturbs_volume:
                samples = samples * _generator(utterance.id, self._seed).uniform(*_VOLUME_RANGE)
            return self._extractor(samples, rate, utterance.id, speed)


def extract_features(
    corpus: Corpus,
    directory: Path,
    options: FeatureOptions,
    perturbation: Perturbation = _UNPERTURBED,
    seed: int = 0,
) -> Corpus:
    """Write a Kaldi data directory with feats.scp and cmvn.scp."""
    directory = directory.absolute()
    in_place = directory.exists() and corpus.path.exists() and directory.samefile(corpus.path)
    if is_shard_set(directory):
        raise InputError(
            "this is a shard set, which never changes; choose another --dir", directory
        )
    if in_place and perturbation != _UNPERTURBED:
        raise InputError("perturbed copies need a directory of their own", directory)
    if not in_place:
        is_ours = (directory / OWN_DATA_MARK).exists()
        refuse_if_present(
            directory, ["wav.scp"] if is_ours else TABLE_FILES, "another data directory"
        )
    written: list[tuple[Utterance, int]] = []
    statistics: dict[str, Array] = defaultdict(lambda: np.zeros(1))
    copies = [(_copy(u, speed), speed) for u in corpus.utterances for speed in perturbation.speeds]
    copies.sort(key=lambda copy: copy[0].id)
    for (before, _), (utterance, _) in pairwise(copies):
        if before.id == utterance.id:
            raise InputError(
                f"{utterance.subject}: the data already has speed-perturbed copies", utterance.place
            )
    copies.sort(key=lambda copy: copy[0].shard)  # So that each shard is fetched once.
    files = str(directory / "feats.ark"), str(directory / "feats.scp")
    with write_archive(*files, sort_script=True) as add:
        results = spread(partial(_CopyExtractor, options, perturbation.volume, seed), copies)
        for (utterance, _), features in zip(
            tracked(copies, "features", len(copies)), results, strict=True
        ):
            if not len(features):
                log.warning("%s: %s is shorter than a frame", utterance.place, utterance.subject)
                features = features.reshape(0, 0)
            else:
                speaker = utterance.speaker
                statistics[speaker] = statistics[speaker] + cmvn_statistics(features)
            add(utterance.id, features)
            written.append((utterance, len(features)))
        if not statistics:
            raise InputError("no utterance is as long as one frame", corpus.path)
    if not in_place:
        write_lines(directory / OWN_DATA_MARK, [])
    written.sort(key=lambda pair: pair[0].id)  # Kaldi needs its tables sorted.
    _write_tables(directory, written, statistics, in_place)
    options.write(directory / "conf")
    log.info("%d utterances, %d frames", len(written), sum(length for _, length in written))
    return read_corpus(directory)


def _copy(utterance: Utterance, speed: float) -> Utterance:
    if speed == 1:
        return utterance
    prefix = f"sp{speed:g}-"
    return replace(
        utterance,
        id=prefix + utterance.id,
        speaker=prefix + utterance.speaker,
        copy_of=utterance.copy_of or utterance.id,
    )


def _write_tables(
    directory: Path,
    written: list[tuple[Utterance, int]],
    statistics: dict[str, Array],
    in_place: bool,
) -> None:
    cmvn_files = str(directory / "cmvn.ark"), str(directory / "cmvn.scp")
    with write_archive(*cmvn_files, lambda out, stats: out.matrix(stats, double=True)) as add:
        for speaker in sorted(statistics):
            add(speaker, statistics[speaker])
    write_lines(directory / "utt2num_frames", (f"{u.id} {length}" for u, length in written))
    if in_place:  # The user's own tables stay as they are.
        return
    utterances = [utterance for utterance, _ in written]
    by_speaker = defaultdict(list)
    for utterance in utterances:
        by_speaker[utterance.speaker].append(utterance.id)
    write_lines(directory / "utt2spk", (f"{u.id} {u.speaker}" for u in utterances))
    write_lines(directory / "spk2utt", (" ".join([s, *by_speaker[s]]) for s in sorted(by_speaker)))
    write_lines(directory / "utt2uniq", (f"{u.id} {u.copy_of or u.id}" for u in utterances))
    write_lines(
        directory / "text", (" ".join([u.id, *u.words]) for u in utterances if u.words is not None)
    )

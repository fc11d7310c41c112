"""From a corpus of audio to a Kaldi data directory of features."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import TABLE_FILES, Corpus, Utterance, read_corpus
from nnetbuild.data.formats.kaldi_directory import has_tables
from nnetbuild.data.placements import copy_placements
from nnetbuild.data.shards.sets import is_shard_set
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import InputError, located
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.recorded import record_options
from nnetbuild.features.samples import generator_for
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.guards import WRITTEN_DATA_MARK, refuse_if_present
from nnetbuild.io.tables import write_archive
from nnetbuild.parallel.team import Team
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

_QUIETEST, _LOUDEST = 0.125, 2.0  # The factors of volume perturbation, as in Kaldi.
_UNPERTURBED = Perturbation()


class _Copy(NamedTuple):
    """An utterance at one speed, under the id that it will be stored with."""

    utterance: Utterance
    speed: float


class _CopyExtractor:
    """Computes the features of one copy after another, on one worker."""

    def __init__(
        self, options: FeatureOptions, perturbs_volume: bool, seed: int, team: Team
    ) -> None:
        self._pipeline = FeaturePipeline(options=options)
        self._reader = AudioReader()
        self._channel = options.channel
        self._perturbs_volume = perturbs_volume
        self._seed = seed

    def __call__(self, copy: _Copy) -> Array:
        utterance = copy.utterance
        with located(utterance.place, utterance.subject):
            if utterance.audio is None:
                raise InputError("there is no audio to compute features from; add wav.scp")
            samples, rate = self._reader.read(utterance.audio, self._channel)
            if self._perturbs_volume:
                random = generator_for(utterance.id, self._seed)
                samples = samples * random.uniform(_QUIETEST, _LOUDEST)
            piece = self._pipeline.for_samples(rate, utterance_id=utterance.id, speed=copy.speed)
            return piece.run(samples)


def extract_features(
    corpus: Corpus,
    directory: Path,
    options: FeatureOptions,
    team: Team,
    perturbation: Perturbation = _UNPERTURBED,
    seed: int = 0,
    *,
    compress: bool = False,
) -> Corpus:
    """Write a data directory with feats.scp and cmvn.scp, and return it as a corpus.

    `directory` may be the corpus's own, whose other tables are then left as they are.
    """
    directory = directory.absolute()
    in_place = directory.exists() and has_tables(corpus.path) and directory.samefile(corpus.path)
    _check_destination(directory, perturbation, in_place=in_place)
    copies = _copies_of(corpus, perturbation.speeds)
    make_extractor = partial(_CopyExtractor, options, perturbation.volume, seed)

    lengths: dict[str, int] = {}
    statistics: dict[str, Array] = {}
    archive, script = directory / "feats.ark", directory / "feats.scp"
    with write_archive(archive, script, compress=compress, sort_script=True) as add:
        results = team.spread(make_extractor, copies)
        for copy, features in zip(tracked(copies, "features", len(copies)), results, strict=True):
            utterance = copy.utterance
            if len(features):
                so_far = statistics.get(utterance.speaker, 0)
                statistics[utterance.speaker] = so_far + cmvn_statistics(features)
            else:
                log.warning("%s: %s is shorter than a frame", utterance.place, utterance.subject)
                features = features.reshape(0, 0)
            add(utterance.id, features)
            lengths[utterance.id] = len(features)
        if not statistics:
            raise InputError("no utterance is as long as one frame", corpus.path)

    if not in_place:
        write_lines(directory / WRITTEN_DATA_MARK, [])
    _write_statistics(directory, statistics)
    write_lines(directory / "utt2num_frames", (f"{key} {lengths[key]}" for key in sorted(lengths)))
    if not in_place:
        _write_utterance_tables(directory, [copy.utterance for copy in copies])
        has_same_times = perturbation.speeds == _UNPERTURBED.speeds and not corpus.shards
        copy_placements(corpus.path if has_same_times else None, directory)
    record_options(options, directory / "conf")
    log.info("%d utterances, %d frames", len(lengths), sum(lengths.values()))
    return read_corpus(directory)


def _check_destination(directory: Path, perturbation: Perturbation, *, in_place: bool) -> None:
    if is_shard_set(directory):
        raise InputError(
            "this is a shard set, which never changes; choose another --dir", directory
        )
    if not in_place:
        is_ours = (directory / WRITTEN_DATA_MARK).exists()
        users_files = ["wav.scp"] if is_ours else TABLE_FILES
        refuse_if_present(directory, users_files, "another data directory")
    elif perturbation != _UNPERTURBED:
        raise InputError("perturbed copies need a directory of their own", directory)


def _copies_of(corpus: Corpus, speeds: Sequence[float]) -> list[_Copy]:
    """Return each utterance at each speed, in an order that fetches every shard once."""
    copies = [_at_speed(utterance, speed) for utterance in corpus.utterances for speed in speeds]
    copies.sort(key=lambda copy: copy.utterance.id)
    for previous, utterance in pairwise(copy.utterance for copy in copies):
        if previous.id == utterance.id:
            raise InputError(
                f"{utterance.subject}: the data already has speed-perturbed copies", utterance.place
            )
    return sorted(copies, key=lambda copy: copy.utterance.shard)


def _at_speed(utterance: Utterance, speed: float) -> _Copy:
    if speed == 1:
        return _Copy(utterance, speed)
    prefix = f"sp{speed:g}-"
    renamed = replace(
        utterance,
        id=prefix + utterance.id,
        speaker=prefix + utterance.speaker,
        copy_of=utterance.copy_of or utterance.id,
    )
    return _Copy(renamed, speed)


def _write_statistics(directory: Path, statistics: Mapping[str, Array]) -> None:
    archive, script = directory / "cmvn.ark", directory / "cmvn.scp"
    with write_archive(archive, script, lambda out, sums: out.matrix(sums, double=True)) as add:
        for speaker in sorted(statistics):
            add(speaker, statistics[speaker])


def _write_utterance_tables(directory: Path, utterances: Sequence[Utterance]) -> None:
    """Write the speakers, originals and transcripts, sorted as Kaldi needs them."""
    tables: dict[str, list[str]] = {"utt2spk": [], "utt2uniq": [], "text": []}
    ids_by_speaker = defaultdict(list)
    for utterance in sorted(utterances, key=lambda utterance: utterance.id):
        ids_by_speaker[utterance.speaker].append(utterance.id)
        tables["utt2spk"].append(f"{utterance.id} {utterance.speaker}")
        tables["utt2uniq"].append(f"{utterance.id} {utterance.copy_of or utterance.id}")
        if utterance.words is not None:
            tables["text"].append(" ".join([utterance.id, *utterance.words]))
    tables["spk2utt"] = [" ".join([name, *ids]) for name, ids in sorted(ids_by_speaker.items())]
    for name, lines in tables.items():
        write_lines(directory / name, lines)

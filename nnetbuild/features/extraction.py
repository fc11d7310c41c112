"""From a corpus of audio to a Kaldi data directory of features."""

import heapq
import io
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import TABLE_FILES, Corpus, Utterance
from nnetbuild.data.formats.kaldi_directory import has_tables
from nnetbuild.data.placements import copy_placements
from nnetbuild.data.shards.sets import is_shard_set
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.recorded import record_options
from nnetbuild.features.samples import generator_for
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.guards import WRITTEN_DATA_MARK, refuse_if_present
from nnetbuild.io.tables import write_archive
from nnetbuild.io.writer import Writer
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import keeping_work
from nnetbuild.piecework.sharing import Task, results_of

log = logging.getLogger(__name__)

_QUIETEST, _LOUDEST = 0.125, 2.0  # The factors of volume perturbation, as in Kaldi.
_UNPERTURBED = Perturbation()


class _Extracted(NamedTuple):
    """The features of an utterance at one speed, ready for the archive."""

    id: str
    speaker: str
    encoded: bytes
    frames: int
    statistics: Array


@dataclass(frozen=True)
class _Extraction:
    """How features are computed and stored."""

    options: FeatureOptions
    perturbation: Perturbation
    seed: int
    compress: bool


class _Extractor:
    """Computes the features of one utterance after another at every speed, on one worker."""

    def __init__(self, extraction: _Extraction, team: Team) -> None:
        self._extraction = extraction
        self._pipeline = FeaturePipeline(options=extraction.options)
        self._reader = AudioReader()

    def __call__(self, utterance: Utterance) -> list[_Extracted]:
        extraction = self._extraction
        with located(utterance.place, utterance.subject):
            if utterance.audio is None:
                raise InputError("there is no audio to compute features from; add wav.scp")
            samples, rate = self._reader.read(utterance.audio, extraction.options.channel)
            speeds = extraction.perturbation.speeds
            return [self._copy_at(speed, utterance, samples, rate) for speed in speeds]

    def _copy_at(self, speed: float, original: Utterance, samples: Array, rate: int) -> _Extracted:
        extraction = self._extraction
        copy = _at_speed(speed, original)
        if extraction.perturbation.volume:
            samples = samples * generator_for(copy.id, extraction.seed).uniform(_QUIETEST, _LOUDEST)
        features = self._pipeline.for_samples(rate, utterance_id=copy.id, speed=speed).run(samples)
        encoded = io.BytesIO()
        write = Writer.compressed_matrix if extraction.compress else Writer.matrix
        write(Writer(encoded, binary=True), features)
        statistics = cmvn_statistics(features)
        return _Extracted(copy.id, copy.speaker, encoded.getvalue(), len(features), statistics)


def extract_features(
    corpus: Corpus,
    directory: Path,
    options: FeatureOptions,
    team: Team,
    perturbation: Perturbation = _UNPERTURBED,
    seed: int = 0,
    *,
    compress: bool = False,
) -> None:
    """Write a data directory with feats.scp and cmvn.scp.

    `directory` may be the corpus's own, whose other tables are then left as they are.
    """
    directory = directory.absolute()
    in_place = directory.exists() and has_tables(corpus.path) and directory.samefile(corpus.path)
    _check_destination(directory, perturbation, in_place=in_place)
    _refuse_repeated_ids(_copies_of(corpus, perturbation.speeds))
    extraction = _Extraction(options, perturbation, seed, compress)
    task = Task(
        name="features",
        settings=extraction,
        make_function=partial(_Extractor, extraction),
        result_type=list[_Extracted],
    )
    with keeping_work(directory) as kept:
        results = results_of(task, corpus.utterances, team, kept)
        at_speeds = (
            zip(map(itemgetter(number), results), corpus.utterances, strict=True)
            for number in range(len(perturbation.speeds))
        )
        copies = heapq.merge(*at_speeds, key=lambda pair: pair[0].id)
        _write_features(copies, corpus.path, directory, in_place=in_place)
        if not in_place:
            _write_utterance_tables(directory, partial(_copies_of, corpus, perturbation.speeds))
            has_same_times = perturbation.speeds == _UNPERTURBED.speeds and not corpus.shards
            copy_placements(corpus.path if has_same_times else None, directory)
        record_options(options, directory / "conf")


def _write_features(
    copies: Iterable[tuple[_Extracted, Utterance]], source: Path, directory: Path, *, in_place: bool
) -> None:
    """Write sorted copies, which come with their originals, and their statistics and lengths."""
    lengths: dict[str, int] = {}
    statistics: dict[str, Array] = {}
    archive, script = directory / "feats.ark", directory / "feats.scp"
    with write_archive(archive, script, Writer.raw) as add:
        for copy, original in copies:
            if copy.frames:
                statistics[copy.speaker] = statistics.get(copy.speaker, 0) + copy.statistics
            else:
                subject = f"utterance {quoted(copy.id)}"
                log.warning("%s: %s is shorter than a frame", original.place, subject)
            add(copy.id, copy.encoded)
            lengths[copy.id] = copy.frames
        if not statistics:
            raise InputError("no utterance is as long as one frame", source)
        if not in_place:
            write_lines(directory / WRITTEN_DATA_MARK, [])
    _write_statistics(directory, statistics)
    write_lines(directory / "utt2num_frames", (f"{key} {n}" for key, n in lengths.items()))
    log.info("%d utterances, %d frames", len(lengths), sum(lengths.values()))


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


def _copies_of(corpus: Corpus, speeds: Sequence[float]) -> Iterator[Utterance]:
    """Yield each utterance at each speed, in the order of the new ids."""
    at_speeds = (map(partial(_at_speed, speed), corpus.utterances) for speed in speeds)
    return heapq.merge(*at_speeds, key=attrgetter("id"))


def _refuse_repeated_ids(copies: Iterable[Utterance]) -> None:
    for previous, utterance in pairwise(copies):
        if previous.id == utterance.id:
            raise InputError(
                f"{utterance.subject}: the data already has speed-perturbed copies", utterance.place
            )


def _at_speed(speed: float, utterance: Utterance) -> Utterance:
    if speed == 1:
        return utterance
    prefix = f"sp{speed:g}-"
    return replace(
        utterance,
        id=prefix + utterance.id,
        speaker=prefix + utterance.speaker,
        copy_of=utterance.copy_of or utterance.id,
    )


def _write_statistics(directory: Path, statistics: Mapping[str, Array]) -> None:
    archive, script = directory / "cmvn.ark", directory / "cmvn.scp"
    with write_archive(archive, script, lambda out, sums: out.matrix(sums, double=True)) as add:
        for speaker in sorted(statistics):
            add(speaker, statistics[speaker])


def _write_utterance_tables(directory: Path, copies: Callable[[], Iterable[Utterance]]) -> None:
    """Write the speakers, originals and transcripts of the utterances, which come sorted."""
    ids_by_speaker = defaultdict(list)
    for copy in copies():
        ids_by_speaker[copy.speaker].append(copy.id)
    tables = {
        "utt2spk": (f"{copy.id} {copy.speaker}" for copy in copies()),
        "utt2uniq": (f"{copy.id} {copy.copy_of or copy.id}" for copy in copies()),
        "text": (" ".join([copy.id, *copy.words]) for copy in copies() if copy.words is not None),
        "spk2utt": (" ".join([name, *ids]) for name, ids in sorted(ids_by_speaker.items())),
    }
    for name, lines in tables.items():
        write_lines(directory / name, lines)

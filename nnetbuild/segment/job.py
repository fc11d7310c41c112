"""`nnetbuild segment`: a data directory of short utterances from a corpus of long recordings."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.placements import recording_ids
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.graph.grammar import NOT_SPOKEN
from nnetbuild.graph.lang import Lang
from nnetbuild.model_dir.directory import ModelDirectory, read_names
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import Recovered, recover
from nnetbuild.parallel.devices import team_for, worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.progress import tracked
from nnetbuild.recognize.acoustic_model import AcousticModel, load_acoustic_model
from nnetbuild.segment.block_scores import BlockScores
from nnetbuild.segment.data_directory import (
    LEFT_OUT_FILE,
    Segmented,
    check_destination,
    scp_entry,
    write_data_directory,
)
from nnetbuild.segment.segmenter import Segmenter, Transcript
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.text.lexicon import read_lexicon
from nnetbuild.text.normalization import Normalizer
from nnetbuild.text.settings import TextSettings
from nnetbuild.text.tags import is_tag

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SegmentJob:
    """What to cut, with what, and where to write it."""

    model: Path
    data: Path
    directory: Path
    device: torch.device
    lang: Path | None = None  # Its pronunciations take the place of those in the model's graph.
    lexicon: Path | None = None  # Further pronunciations.
    features: FeatureOptions | None = None  # In place of the model's own.
    settings: SegmentSettings = field(default_factory=SegmentSettings)
    text: TextSettings = field(default_factory=TextSettings)
    only: Collection[str] | None = None  # The ids to cut, if not all. The others stay whole.
    allow_pipes: bool = False
    channel: int | None = None  # Of the audio.


def segment(job: SegmentJob, team: Team) -> None:
    """Write a data directory of the stretches whose words match their audio."""
    check_destination(job.directory)
    corpus = read_corpus(
        job.data, prefer_audio=True, allow_pipes=job.allow_pipes, channel=job.channel
    )
    _check_corpus(corpus)
    recordings = recording_ids(corpus)
    long = [item for item in corpus.utterances if job.only is None or item.id in job.only]
    team = team_for(job.device, team)
    found = tracked(team.spread(partial(_segmenter_for, job, long), long), "cutting", len(long))
    results = dict(zip((item.id for item in long), found, strict=True))
    _report(results, job)
    reader = AudioReader()
    for utterance in corpus.utterances:
        if utterance.id not in results:
            results[utterance.id] = _whole(utterance, reader)
    write_data_directory(
        job.directory, [(recordings[key], results[key]) for key in sorted(results)]
    )


def _check_corpus(corpus: Corpus) -> None:
    if not corpus.has_transcripts:
        raise InputError("there are no transcripts to cut the audio by", corpus.path)
    for utterance in corpus.utterances:
        if not utterance.audio:
            raise InputError("there are only features here, and segments need audio", corpus.path)
        with located(utterance.place):
            scp_entry(utterance.audio)


def _segmenter_for(job: SegmentJob, utterances: Sequence[Utterance], team: Team) -> Segmenter:
    directory = ModelDirectory.find(job.model)
    if directory.is_ctc:
        raise InputError("a CTC model has no phones to align", directory.model_file)
    model = load_acoustic_model(directory, worker_device(job.device, team), Ivectors())
    scores = BlockScores(model, job.features or directory.read_feature_options(model.input_dim))
    lexicon = _lexicon_of(model, job.lang)
    if job.lexicon:
        entries = read_lexicon(job.lexicon)
        with located(job.lexicon):
            lexicon = lexicon.with_words(entries)
    normalizer = None
    if job.text.applies(by_default=True):
        rules = directory.read_text_rules()
        normalizer = Normalizer.of(lexicon.pronunciations, rules, job.text.language)

    transcripts = (Transcript(item.words or (), normalizer) for item in utterances)
    words = {word for transcript in transcripts for word in transcript.words if not is_tag(word)}
    lexicon = lexicon.with_words(lexicon.guessed(words))
    if unknown := sorted(word for word in words if word not in lexicon.pronunciations):
        log.warning(
            "%d words cannot be pronounced, and match any sound: %s", len(unknown), some_of(unknown)
        )
    return Segmenter(scores, lexicon, normalizer, job.settings)


def _lexicon_of(model: AcousticModel, lang_directory: Path | None) -> Recovered:
    """Return the pronunciations in a lang directory, or else those in the model's graph."""
    directory = model.directory
    if lang_directory is None:
        if not directory.files.graph.is_dir():
            raise InputError(
                "there is no graph to take pronunciations from; give --lang", directory.root
            )
        return recover(directory, GraphDirectory(directory.files.graph), model.transitions)
    lang = Lang(lang_directory)
    directory.check_phones(model.transitions.topology, lang)
    by_id = lang.pronunciations()
    pronunciations = {
        word: [tuple(phones) for phones in by_id[number]]
        for word, number in lang.words.items()
        if number in by_id and word not in NOT_SPOKEN
    }
    hmms = directory.read_hmms(model.transitions)
    return Recovered(hmms, pronunciations, lang.silence[0], read_names(lang.phones_file))


def _whole(utterance: Utterance, reader: AudioReader) -> Segmented:
    audio = utterance.audio
    assert audio
    with located(utterance.place, utterance.subject):
        seconds = reader.seconds(audio)
    timed = replace(utterance, audio=replace(audio, end=audio.start + seconds))
    return Segmented([timed] if seconds else [], [], seconds)


def _report(results: dict[str, Segmented], job: SegmentJob) -> None:
    """Say how much is kept, and refuse to go on if nothing is."""
    kept = {key: result.kept_seconds for key, result in results.items()}
    if not any(kept.values()):
        problem = "no part of any transcript matches its audio; is the model for this language?"
        raise InputError(problem, job.data)
    if poor := [key for key, result in results.items() if 2 * kept[key] < result.seconds]:
        log.warning("less than half is kept of %d recordings: %s", len(poor), some_of(poor))
    log.info(
        "kept %.1f of %.1f minutes, as %d utterances; the rest is listed in %s",
        sum(kept.values()) / 60,
        sum(result.seconds for result in results.values()) / 60,
        sum(len(result.utterances) for result in results.values()),
        job.directory / LEFT_OUT_FILE,
    )

"""The user's recordings as utterances that can be trained on: checked, and cut if they are long."""

import logging
from dataclasses import replace
from typing import NamedTuple

from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, located
from nnetbuild.model_dir.graph_recovery import Recovered
from nnetbuild.progress import tracked
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.segment.block_scores import BlockScores
from nnetbuild.segment.segmenter import Segmenter
from nnetbuild.segment.settings import SegmentSettings

log = logging.getLogger(__name__)

_LONGEST_SECONDS = 30.0  # Of an utterance that is trained on whole.


class Speech(NamedTuple):
    """Short utterances with transcripts, and a line on each stretch that is left out."""

    corpus: Corpus
    seconds: dict[str, float]  # The length of each utterance, by its id.
    skipped: list[str]


def usable_speech(corpus: Corpus, model: NetworkModel, recovered: Recovered) -> Speech:
    """Read all the audio, and keep of each long utterance the parts that match its transcript."""
    options = model.directory.read_feature_options(model.input_dim)
    pipeline = replace(model.pipeline, options=options)
    scores = BlockScores(model, options)
    segmenter = Segmenter(scores, recovered, None, SegmentSettings())
    utterances: list[Utterance] = []
    seconds = {}
    skipped = []
    for whole in tracked(corpus.utterances, "reading", len(corpus.utterances)):
        assert whole.audio
        if whole.words is None:
            skipped.append(f"{whole.subject}: it has no transcript")
            continue
        pieces = [whole]
        with located(whole.place, whole.subject):
            if scores.reader.seconds(whole.audio) > _LONGEST_SECONDS:
                pieces, left_out, _ = segmenter(whole)
                skipped += [
                    f"{whole.subject}: from {start:.2f} to {end:.2f} s, the words do not match"
                    for start, end, _ in left_out
                ]
            for piece in pieces:
                assert piece.audio
                samples, rate = scores.reader.read(piece.audio, options.channel)
                pipeline.for_samples(rate)  # It refuses a rate that the model does not allow.
                _warn_of_narrow_band(rate, options.sample_frequency)
                seconds[piece.id] = len(samples) / rate
        utterances += pieces
    if not any(seconds.values()):
        raise InputError("no transcript here matches any audio", corpus.path)
    if skipped:
        log.warning("%d stretches of audio are left out; the first is %s", len(skipped), skipped[0])
    utterances.sort(key=lambda utterance: utterance.id)
    return Speech(replace(corpus, utterances=tuple(utterances)), seconds, skipped)


def _warn_of_narrow_band(rate: int, models_rate: float) -> None:
    if rate < models_rate:
        log.warning(
            "there is audio at %d Hz, and the model is for %g Hz; once adapted to it, "
            "the model will be worse on audio with the full band",
            rate,
            models_rate,
        )

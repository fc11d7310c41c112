"""Reading a user's corpus through, to measure it and to find all of its problems at once."""

from dataclasses import dataclass, field

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.errors import InputError
from nnetbuild.progress import tracked

_FRAME_SECONDS = 0.01
_RATE_OF_FEATURES = 0  # They have no sampling rate.


@dataclass
class Survey:
    """What was found in a corpus. `mistakes` and `unusable` are messages for the user."""

    corpus: Corpus
    mistakes: list[str] = field(default_factory=list)  # Nothing is trained until they are mended.
    unusable: list[str] = field(default_factory=list)  # Left out, or trained as silence.
    usable: list[Utterance] = field(default_factory=list)
    seconds_by_rate: dict[int, float] = field(default_factory=dict)  # Of the usable speech.

    @property
    def hours(self) -> float:
        """The duration of the usable speech."""
        return sum(self.seconds_by_rate.values()) / 3600


def survey_corpus(corpus: Corpus) -> Survey:
    """Read every utterance of a corpus."""
    survey = Survey(corpus)
    audio = AudioReader()
    features = StoredFeatures()
    for utterance in tracked(corpus.utterances, "checking", len(corpus.utterances)):
        where = f"{utterance.place}: {utterance.subject}"
        transcript_problem = _transcript_problem(utterance)
        if transcript_problem:
            survey.unusable.append(f"{where} {transcript_problem}")
        try:
            seconds, rate = _duration_and_rate(utterance, audio, features)
        except InputError as error:
            survey.mistakes.append(str(error) if error.where else f"{where}: {error}")
            continue
        if seconds and not transcript_problem:
            survey.usable.append(utterance)
            survey.seconds_by_rate[rate] = survey.seconds_by_rate.get(rate, 0) + seconds
    return survey


def _transcript_problem(utterance: Utterance) -> str | None:
    if utterance.words is None:
        return "has no transcript"
    if not utterance.words:
        return "has an empty transcript"
    return None


def _duration_and_rate(
    utterance: Utterance, audio: AudioReader, features: StoredFeatures
) -> tuple[float, int]:
    """Read an utterance, and return its duration in seconds and its sampling rate in Hz."""
    if utterance.audio:
        samples, rate = audio.read(utterance.audio)
        return len(samples) / rate, rate
    return _FRAME_SECONDS * len(features.read(utterance)), _RATE_OF_FEATURES

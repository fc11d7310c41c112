"""Cutting one long utterance, from its audio and its written words to short utterances."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from nnetbuild.data.utterances import Utterance
from nnetbuild.errors import located
from nnetbuild.model_dir.graph_recovery import Recovered
from nnetbuild.segment.block_scores import BlockScores
from nnetbuild.segment.cutting import Cutter, Piece, TextWord
from nnetbuild.segment.data_directory import LeftOut, Segmented
from nnetbuild.segment.matching import Matcher
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.text.normalization import Normalizer, Phrase
from nnetbuild.text.tags import is_tag

_LONGEST_UNLISTED_SECONDS = 1.0  # A stretch without words is listed as left out only if longer.


class Transcript:
    """A transcript's words as a model has them, and the way back to how they are written."""

    def __init__(self, written: Sequence[str], normalizer: Normalizer | None) -> None:
        as_written = (Phrase(word, (word,)) for word in written)
        self._phrases = list(normalizer.phrases(written) if normalizer else as_written)
        self.words = [word for phrase in self._phrases for word in phrase.words]
        firsts = accumulate((len(phrase.words) for phrase in self._phrases), initial=0)
        # Of several that begin at one word, the last has it: a lone dash goes with what precedes.
        self._phrase_at = {word: phrase for phrase, word in enumerate(firsts)} | {0: 0}

    def begins_phrase(self, number: int) -> bool:
        """Say whether the written text can be divided before this word."""
        return number in self._phrase_at

    def written(self, words: range) -> tuple[str, ...]:
        """Return the written form of some whole phrases, given the numbers of their words."""
        phrases = self._phrases[self._phrase_at[words.start] : self._phrase_at[words.stop]]
        return tuple(part for phrase in phrases for part in phrase.written.split(" "))


class Segmenter:
    """Cuts one utterance after another, on one worker."""

    def __init__(
        self,
        scores: BlockScores,
        lexicon: Recovered,
        normalizer: Normalizer | None,
        settings: SegmentSettings,
    ) -> None:
        self._scores = scores
        self._pronunciations = lexicon.pronunciations
        self._normalizer = normalizer
        self._settings = settings
        self._matcher = Matcher(lexicon.hmms, lexicon.silence)

    def __call__(self, utterance: Utterance) -> Segmented:
        """Return the parts of an utterance whose words match its audio, and what lies between."""
        audio = utterance.audio
        assert audio
        transcript = Transcript(utterance.words or (), self._normalizer)
        with located(utterance.place, utterance.subject):
            seconds = self._scores.reader.seconds(audio)
            pieces = self._pieces(utterance, transcript, seconds) if transcript.words else []
        utterances = [
            replace(
                utterance,
                id=f"{utterance.id}-{round(100 * start):07}-{round(100 * end):07}",
                words=transcript.written(words),
                audio=replace(audio, start=audio.start + start, end=audio.start + end),
            )
            for start, end, words in pieces
        ]
        left_out = [
            LeftOut(audio.start + start, audio.start + end, " ".join(transcript.written(words)))
            for start, end, words in _between(pieces, seconds, len(transcript.words))
        ]
        return Segmented(utterances, left_out, seconds)

    def _pieces(self, utterance: Utterance, transcript: Transcript, seconds: float) -> list[Piece]:
        assert utterance.audio
        # A model's word for noise or unknown speech fits less well than any sound does.
        spellings = [
            () if is_tag(word) else self._pronunciations.get(word, ()) for word in transcript.words
        ]
        match = self._matcher(spellings, self._scores(utterance.audio, seconds))
        text = [
            TextWord(is_known=bool(ways), may_begin=transcript.begins_phrase(number))
            for number, ways in enumerate(spellings)
        ]
        pieces = Cutter(match, text, self._scores.frame_seconds, self._settings).pieces()
        return [piece._replace(end=min(piece.end, seconds)) for piece in pieces]


def _between(pieces: Sequence[Piece], seconds: float, num_words: int) -> Iterator[Piece]:
    """Yield what no piece covers, of the audio or of the text."""
    time, word = 0.0, 0
    for piece in [*pieces, Piece(seconds, seconds, range(num_words, num_words))]:
        words = range(word, max(word, piece.words.start))
        if words or piece.start - time > _LONGEST_UNLISTED_SECONDS:
            yield Piece(time, piece.start, words)
        time, word = piece.end, piece.words.stop

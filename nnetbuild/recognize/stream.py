"""Words from samples as they arrive.

A step weighs the frames by the best path so far, updates the i-vector, runs the network and the
search on some more frames, and tests the endpoint rules. A gap of digital silence is not searched.
The audio before it is finished as if it ended there, and the gap counts towards an endpoint.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.features.digital_silence import Gap, SilenceGate
from nnetbuild.io.timed_text import Word
from nnetbuild.recognize.samples import SampleDecoder, Samples
from nnetbuild.recognize.silence import Silence
from nnetbuild.recognize.stream_scores import StreamScores
from nnetbuild.recognize.streaming_model import StreamingModel
from nnetbuild.recognize.timeline import Timeline
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.endpoints import EndpointRules, Progress

_LONGEST_BLOCK_SECONDS = 10  # More samples than this are taken in turns, to bound the memory.
_SPEAKER_MEMORY_SECONDS = 600  # After so long Vosk forgets the speaker, and we nearly do.


class _Utterance:
    """The search of the utterance that is under way, which began `start` seconds in."""

    def __init__(self, model: StreamingModel, start: float) -> None:
        self._model = model
        self._search = model.recognizer.start_search()
        self.timeline = Timeline(start)
        self.num_frames = 0
        self._path: Hypothesis | None = None  # The best so far, wherever it ends.
        self._partial: list[Word] | None = []  # None until they are asked for again.

    @property
    def seconds(self) -> float:
        """How much audio has been searched."""
        return self.num_frames * self._model.frame_seconds

    @property
    def alignment(self) -> Array:
        """The transition-ids of the best path so far."""
        return self._path.alignment if self._path else np.zeros(0, np.int32)

    def advance(self, output: Array) -> None:
        """Search the network's next output, (frames, pdfs)."""
        if len(output):
            self._search.advance(self._model.recognizer.model.evaluator.less_priors(output))
            self.num_frames += len(output)
            self._path = self._search.partial()
            self._partial = None

    def progress(self, silence: Silence, now: float) -> Progress:
        """Return how it stands at a time in the stream. All after its frames is silence."""
        if len(self.alignment) < self.num_frames:  # No path fits, so there is nothing to wait for.
            return Progress(math.inf, math.inf, 0.0)
        speech_frames = self.num_frames - silence.trailing_frames(self.alignment)
        length = now - self.timeline.end_at(0)
        trailing = now - self.timeline.end_at(speech_frames * self._model.frame_seconds)
        return Progress(length, trailing, self._search.cost_of_ending())

    def partial_words(self) -> list[Word]:
        """Return the words of the best path so far."""
        if self._partial is None:
            assert self._path
            pairs = zip(self._words_of(self._path), self._search.partial_confidences(), strict=True)
            self._partial = [word._replace(confidence=round(share, 3)) for word, share in pairs]
        return list(self._partial)

    def final_words(self) -> list[Word]:
        """Return its words, if it ends here."""
        if not self.num_frames:
            return []
        return self._words_of(self._model.second_pass(self._search.finish()))

    def _words_of(self, path: Hypothesis) -> list[Word]:
        words = self._model.recognizer.timed_words(path, self._model.frame_seconds)
        return self.timeline.place(words)


class Stream:
    """One speaker's audio under way, which `Transcriber.stream` gives.

    Public: `accept`, `partial` and `finish`. One thread at a time may use it. Times are in seconds
    from its start.
    """

    def __init__(self, model: StreamingModel, sample_rate: int, endpoints: EndpointRules) -> None:
        self._model = model
        self._rate = sample_rate
        self._endpoints = endpoints
        self._silence = Silence(model.recognizer, model.options, endpoints.silence_phones)
        self._samples = SampleDecoder()
        self._gate = SilenceGate(sample_rate)
        self._scores = StreamScores(model.pipeline, model.network, model.chunk, sample_rate)
        self._step = model.next_step(0)
        self._utterance = _Utterance(model, 0.0)
        self._num_samples = 0  # With those of gaps.
        self._unfaded_seconds = 0.0
        self._is_in_gap = False
        self._is_finished = False

    def accept(self, samples: Samples) -> list[Word]:
        """Take the next samples, and return the words that have just become final.

        Give one channel: an array of floats from -1 to 1 or of int16, or the bytes of little-endian
        16-bit samples, which may be cut anywhere.
        """
        return list(chain.from_iterable(self.utterances_after(samples)))

    @property
    def partial(self) -> list[Word]:
        """The words since the last final one, which may still change."""
        return self._utterance.partial_words()

    def finish(self) -> list[Word]:
        """End the stream, and return all the words that were not yet final."""
        return list(chain.from_iterable(self.last_utterances()))

    def utterances_after(self, samples: Samples) -> list[list[Word]]:
        """Internal. Do as `accept` does, but keep each utterance's words apart."""
        if self._is_finished:
            raise InputError("this stream is finished; start another with stream()")
        return list(filter(None, self._take(self._gate.accept(self._samples.decode(samples)))))

    def last_utterances(self) -> list[list[Word]]:
        """Internal. Do as `finish` does, but keep each utterance's words apart."""
        if self._is_finished:
            return []
        self._is_finished = True
        self._samples.finish()
        utterances = [*self._take(self._gate.finish()), *self._stop_audio()]
        return list(filter(None, [*utterances, self._end_utterance(self._seconds_heard)]))

    def words_in_recording(self, parts: Iterable[Array | Gap]) -> list[Word]:
        """Internal. Take all the audio, as samples on the 16-bit scale and gaps, and finish."""
        return [*chain.from_iterable(self._take(parts)), *self.finish()]

    @property
    def _seconds_heard(self) -> float:
        return self._num_samples / self._rate

    def _take(self, parts: Iterable[Array | Gap]) -> Iterator[list[Word]]:
        """Yield the words of each utterance that these parts bring to an end."""
        for part in parts:
            yield from self._skip(part) if isinstance(part, Gap) else self._hear(part)

    def _hear(self, samples: Array) -> Iterator[list[Word]]:
        if self._is_in_gap:
            self._is_in_gap = False
            self._scores.restart()
            self._step = self._model.next_step(0)
            if self._utterance.num_frames:
                self._utterance.timeline.resume(self._utterance.seconds, self._seconds_heard)
            else:
                self._utterance.timeline = Timeline(self._seconds_heard)
        self._num_samples += len(samples)
        block = math.ceil(_LONGEST_BLOCK_SECONDS * self._rate)
        for start in range(0, len(samples), block):
            self._scores.accept(samples[start : start + block])
            yield from self._take_steps()

    def _skip(self, gap: Gap) -> Iterator[list[Word]]:
        yield from self._stop_audio()
        self._num_samples += gap.num_samples
        if self._utterance.num_frames:
            progress = self._utterance.progress(self._silence, self._seconds_heard)
            if self._endpoints.have_ended(progress):
                yield self._end_utterance(self._seconds_heard)

    def _stop_audio(self) -> Iterator[list[Word]]:
        """Search all the audio so far, as none will follow on from it."""
        if not self._is_in_gap:
            self._is_in_gap = True
            self._scores.finish()
            yield from self._take_steps()
            self._utterance.advance(self._scores.take_the_rest(self._weights))

    def _take_steps(self) -> Iterator[list[Word]]:
        while self._step.num_heard <= self._scores.num_frames:
            utterance = self._utterance
            num_heard, num_inputs = self._step
            utterance.advance(self._scores.take(num_inputs, num_heard, self._weights))
            now = utterance.timeline.end_at(utterance.seconds)
            progress = utterance.progress(self._silence, now)
            silence_to_go = math.inf
            if self._endpoints.have_ended(progress):
                yield self._end_utterance(now)
            else:
                silence_to_go = self._endpoints.silence_to_go(progress)
            self._step = self._model.next_step(self._scores.num_outputs, silence_to_go)

    def _weights(self, num_frames: int) -> tuple[int, Array]:
        """Return the first frame whose weight may change, and the weights from there on.

        Frames are counted from the last gap, which the utterance may have begun before.
        """
        first_output = self._scores.num_outputs - self._utterance.num_frames
        alignment = self._utterance.alignment[max(0, -first_output) :]
        start = max(0, first_output) * self._model.stride
        first, weights = self._silence.weights(alignment, num_frames - start)
        return start + first, weights

    def _end_utterance(self, now: float) -> list[Word]:
        """Return the utterance's words, and start the next one."""
        words = self._utterance.final_words()
        self._unfaded_seconds += self._utterance.seconds
        if self._scores.speaker and self._unfaded_seconds > _SPEAKER_MEMORY_SECONDS:
            self._scores.speaker.fade()
            self._unfaded_seconds = 0.0
        self._utterance = _Utterance(self._model, now)
        return words

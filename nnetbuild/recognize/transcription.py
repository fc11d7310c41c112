"""From a recording or a stream to words, with their times and confidences."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader, check_sample_rate
from nnetbuild.data.corpus import Audio
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.speech import without_long_silences
from nnetbuild.io.timed_text import Word
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.layouts import finished_model_folder
from nnetbuild.model_dir.phrase_graph import PhraseList, PhraseSource
from nnetbuild.parallel.devices import choose_device
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.recording import RecordingRecognizer
from nnetbuild.recognize.samples import scaled_samples
from nnetbuild.recognize.second_pass import SecondPass
from nnetbuild.recognize.stream import Stream
from nnetbuild.recognize.streaming_model import StreamingModel, why_it_cannot_stream


class Transcriber:
    """A model with its graph, ready for recordings and streams. Threads may share one.

    `folder` is a recipe's work directory, the `model` in that or one of its checkpoints, a Vosk
    directory or its zip, or a Kaldi chain or online directory. `search` takes the keys of a
    recipe's `decode` section, such as `beam=10`.

    `grammar` is a list of phrases, or the path of a file that has one on each line. Only those are
    then recognised, and any other speech is the word `[unk]`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: str = "auto",
        grammar: PhraseSource | None = None,
        **search: float,
    ) -> None:
        phrases = None if grammar is None else PhraseList.read(grammar)
        directory = ModelDirectory.find(finished_model_folder(Path(folder)))
        is_whole = directory.model_file.exists() and directory.files.graph.is_dir()
        if not (is_whole or directory.files.is_deployed):  # There, the missing file is named.
            raise InputError(
                "expected a finished recipe's directory, or one with final.mdl and graph/", folder
            )
        graph = GraphDirectory(directory.files.graph)
        # A directory that was made for an online decoder is run as that would run it.
        is_online = directory.files.is_deployed and device in ("auto", "cpu")
        wants_cpu = device == "auto" and search.get("int8")
        chosen_device = choose_device("cpu" if is_online or wants_cpu else device)
        self._recognizer = Recognizer(directory, graph, chosen_device, search, Ivectors(), phrases)
        model = self._recognizer.model
        self._features = directory.read_feature_options(model.input_dim)
        self._pipeline = replace(model.pipeline, options=self._features)
        self._online = directory.read_online_options()
        self._second_pass = SecondPass(self._recognizer, graph, self._online)
        can_stream = not (why_it_cannot_stream(model) or self._recognizer.settings.int8)
        self._streams_recordings = is_online and can_stream

    @property
    def sample_rate(self) -> int:
        """The rate of the model's audio, in Hz. Audio at another rate is resampled."""
        return round(self._features.sample_frequency)

    @property
    def channel(self) -> int | None:
        """Internal. The channel of a recording that the model takes, or None for their mean."""
        return self._features.channel

    def __call__(self, audio: str | os.PathLike[str] | Array, sample_rate: int = 0) -> list[Word]:
        """Return the words in an audio file, or in mono samples at `sample_rate` Hz.

        Samples are floats from -1 to 1, or 16-bit integers.
        """
        if isinstance(audio, str | os.PathLike):
            if sample_rate:
                raise InputError("a file has its own sample rate", audio)
            return self.words_in(Audio(Path(audio)), AudioReader())
        if sample_rate < 1:
            raise InputError("give one channel of finite floats or int16, and its sample_rate")
        check_sample_rate(sample_rate)
        return self._transcribe(scaled_samples(audio), sample_rate)

    def stream(
        self, sample_rate: int | None = None, *, endpoint: Mapping[str, object] | None = None
    ) -> Stream:
        """Start recognising one speaker's audio, which comes at `sample_rate` Hz or the model's.

        `endpoint` changes the directory's rules for when an utterance has ended. It takes Kaldi's
        options, as in `{"rule2.min-trailing-silence": 0.3}`.
        """
        if sample_rate is None:
            sample_rate = self.sample_rate
        check_sample_rate(sample_rate)
        flags = {name: str(value) for name, value in (endpoint or {}).items()}
        return Stream(self._streaming_model, sample_rate, self._online.endpoints.with_flags(flags))

    def words_in(self, audio: Audio, reader: AudioReader) -> list[Word]:
        """Internal. Return the words in a stretch of a recording, timed from its start."""
        samples, rate = reader.read(audio, self.channel)
        with located(audio.source):
            return self._transcribe(samples, rate)

    @cached_property
    def _streaming_model(self) -> StreamingModel:
        return StreamingModel(self._recognizer, self._pipeline, self._online, self._second_pass)

    def _transcribe(self, samples: Array, rate: int) -> list[Word]:
        parts = without_long_silences(samples, rate)
        if self._streams_recordings:
            return self.stream(rate).words_in_recording(parts)
        return RecordingRecognizer(self._recognizer, self._pipeline, self._second_pass)(parts, rate)

"""Reading audio."""

import io
from pathlib import Path

import numpy as np
import soundfile

from nnetbuild.data.corpus import Audio
from nnetbuild.data.shards.sets import Member
from nnetbuild.errors import InputError
from nnetbuild.io.reader import Array
from nnetbuild.io.streams import open_file, open_input

FULL_SCALE = 32768  # Kaldi's features are of 16-bit sample values.
_LONGEST_OVERSHOOT = 0.5  # Seconds that a segment may run past its recording, as in Kaldi.


class AudioReader:
    """Keeps the last command's output, since its segments usually come one after another."""

    def __init__(self) -> None:
        self._command, self._output = "", b""

    def read(self, audio: Audio) -> tuple[Array, int]:
        """Mono samples and their rate. Channels are averaged."""
        try:
            if isinstance(audio.source, Path):
                with open_file(audio.source) as file:
                    return _decode(file, audio)
            return _decode(io.BytesIO(self.encoded(audio)), audio)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{audio.source} is not readable audio: {error.error_string}"
            ) from None
        except InputError as error:
            raise InputError(str(error)) from None  # So that the caller adds the utterance.

    def encoded(self, audio: Audio) -> bytes:
        """The whole recording, as a file."""
        if isinstance(audio.source, Member):
            return audio.source.read()
        if isinstance(audio.source, Path):
            with open_file(audio.source) as file:
                return file.read()
        if audio.source != self._command:
            with open_input(audio.source) as stream:
                output = stream.read()
            self._command, self._output = audio.source, output
        return self._output


def _decode(stream: object, audio: Audio) -> tuple[Array, int]:
    with soundfile.SoundFile(stream) as file:
        rate, duration = file.samplerate, file.frames / file.samplerate
        if audio.start > duration or (audio.end or 0) > duration + _LONGEST_OVERSHOOT:
            raise InputError(
                f"the segment goes past the end of {audio.source}, at {duration:.2f} s"
            )
        first = round(audio.start * rate)
        if first:
            file.seek(first)
        count = -1 if audio.end is None else round(audio.end * rate) - first
        samples = file.read(count, dtype="float32", always_2d=True).mean(axis=1) * FULL_SCALE
    if not np.isfinite(samples).all():
        raise InputError(f"{audio.source} holds NaN or infinity")
    return samples, rate

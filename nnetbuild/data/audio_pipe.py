"""Reading audio from a pipe, a block at a time, as soon as it has come."""

import io
import struct
from collections.abc import Iterator

import numpy as np
import soundfile

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError

_MOST_BYTES = 1 << 16  # In one read.
_LONGEST_FORMAT = 1 << 12  # Bytes.
_UNKNOWN_SIZE = 0x7FFF0000  # And above, or 0: what is written into a header that is sent first.
_CHUNK_HEAD = struct.Struct("<4sI")  # The chunk's name and its size.
_FORMAT_HEAD = struct.Struct("<HHIIH")  # Encoding, channels, rate, bytes a second, bytes a frame.
_PCM = 1
_OTHER_FORMATS = (b"fLaC", b"OggS", b"ID3", b"NIST", b"FORM", b"RIFX", b"RF64", b".snd")


class AudioPipe:
    """WAV, or else one channel of bare little-endian 16-bit samples at `raw_rate` Hz.

    Making one waits for the header, or for the first samples. WAV files may follow one another.
    """

    def __init__(self, pipe: io.BufferedIOBase, raw_rate: int) -> None:
        self._pipe = pipe
        self._unread = pipe.read(4)
        if self._unread.startswith(_OTHER_FORMATS):
            raise InputError("only WAV and 16-bit samples can be streamed; convert this to WAV")
        self._format = _FORMAT_HEAD.pack(_PCM, 1, raw_rate, 2 * raw_rate, 2) + struct.pack("<H", 16)
        self._size: int | None = 0  # Of the samples that come next. None if there are none.
        if self._unread == b"RIFF":
            self._format = b""
            self._size = self._skip_to_samples()
            if self._size is None:
                raise InputError("the WAV header is cut short")
        self.rate: int = _FORMAT_HEAD.unpack_from(self._format)[2]

    def blocks(self, channel: int | None = None) -> Iterator[Array]:
        """Yield floats from -1 to 1, (samples,), of one channel or else of the channels' mean."""
        while self._size is not None:
            _, num_channels, rate, _, frame_bytes = _FORMAT_HEAD.unpack_from(self._format)
            if rate != self.rate:
                raise InputError(f"the sample rate changes from {self.rate} to {rate} Hz")
            if channel is not None and channel >= num_channels:
                raise InputError(f"the audio has no channel {channel}")
            for frames in self._whole_frames(self._size, max(1, frame_bytes)):
                samples = self._decode(frames)
                yield samples.mean(axis=1) if channel is None else samples[:, channel]
            self._size = self._skip_to_samples()

    def _whole_frames(self, size: int, frame_bytes: int) -> Iterator[bytes]:
        remaining = size if 0 < size < _UNKNOWN_SIZE else np.inf
        waiting, self._unread = self._unread, b""
        while remaining and (arrived := self._pipe.read1(int(min(remaining, _MOST_BYTES)))):
            remaining -= len(arrived)
            waiting += arrived
            whole = len(waiting) - len(waiting) % frame_bytes
            if whole:
                yield waiting[:whole]
            waiting = waiting[whole:]
        if len(waiting) >= frame_bytes:  # They were read in looking for a header.
            yield waiting
        if size % 2 and (following := self._pipe.read(1)) != b"\0":  # Not all writers pad.
            self._unread = following

    def _decode(self, frames: bytes) -> Array:
        """Return (samples, channels), by handing libsndfile the frames as a WAV file."""
        body = b"WAVE" + _chunk(b"fmt ", self._format) + _chunk(b"data", frames)
        try:
            samples: Array
            samples, _ = soundfile.read(
                io.BytesIO(_chunk(b"RIFF", body)), dtype="float32", always_2d=True
            )
        except soundfile.LibsndfileError as error:
            raise InputError(f"this is not readable audio: {error.error_string}") from None
        return samples

    def _skip_to_samples(self) -> int | None:
        """Read up to the next samples, and return their size in bytes, or None at the end."""
        while True:
            head = self._unread + self._pipe.read(_CHUNK_HEAD.size - len(self._unread))
            self._unread = b""
            if len(head) < _CHUNK_HEAD.size:
                return None
            name, size = _CHUNK_HEAD.unpack(head)
            if name == b"data":
                if len(self._format) < _FORMAT_HEAD.size:
                    raise InputError("the WAV header does not say how the samples are stored")
                return int(size)
            size = len(b"WAVE") if name == b"RIFF" else size + size % 2
            if name == b"fmt " and size <= _LONGEST_FORMAT:
                self._format = self._pipe.read(size)
                continue
            while size and (skipped := self._pipe.read(min(size, _MOST_BYTES))):
                size -= len(skipped)


def _chunk(name: bytes, content: bytes) -> bytes:
    return _CHUNK_HEAD.pack(name, len(content)) + content

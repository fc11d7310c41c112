"""The forms in which a program may hand over samples."""

import logging

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import FULL_SCALE
from nnetbuild.errors import InputError

log = logging.getLogger(__name__)

Samples = Array | bytes | bytearray | memoryview


def scaled_samples(samples: Array) -> Array:
    """Return one channel of floats from -1 to 1, or of int16, as float32 on the 16-bit scale."""
    values = np.asarray(samples)
    if values.shape[1:] == (1,):  # As a microphone's library gives one channel.
        values = values[:, 0]
    is_float = values.dtype.kind == "f" and np.isfinite(values).all()
    if values.ndim != 1 or not (is_float or values.dtype == np.int16):
        raise InputError("give one channel of finite floats or int16, and its sample_rate")
    return values.astype(np.float32) * (FULL_SCALE if is_float else 1)


class SampleDecoder:
    """Turns a stream's arrays or bytes into float32 on the 16-bit scale."""

    def __init__(self) -> None:
        self._odd_byte = b""

    def decode(self, samples: Samples) -> Array:
        """Return the whole samples that these complete."""
        if isinstance(samples, bytes | bytearray | memoryview):
            encoded = self._odd_byte + bytes(samples)
            count = len(encoded) // 2
            self._odd_byte = encoded[2 * count :]
            return np.frombuffer(encoded, "<i2", count).astype(np.float32)
        if self._odd_byte:
            raise InputError("the bytes before this array ended in the middle of a sample")
        return scaled_samples(samples)

    def finish(self) -> None:
        """Warn if half a sample is left over."""
        if self._odd_byte:
            log.warning("the stream ends in the middle of a 16-bit sample")

"""Reading WAV and bare samples from a pipe."""

import io
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.audio_pipe import AudioPipe
from nnetbuild.errors import InputError

STEREO = np.random.default_rng(0).uniform(-1, 1, (101, 2))


class Trickle(io.BytesIO):
    """A pipe in which only so many bytes have come at a time."""

    def __init__(self, content, most):
        super().__init__(content)
        self._most = most

    def read1(self, size):
        return super().read1(min(size, self._most))


def wav(samples, subtype="PCM_16", container="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, 8000, subtype, format=container)
    return file.getvalue()


def heard(content, most=1000, channel=None):
    pipe = AudioPipe(Trickle(content, most), raw_rate=16000)
    return np.concatenate([[], *pipe.blocks(channel)]), pipe.rate


@given(
    st.sampled_from(["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"]),
    st.sampled_from(["WAV", "WAVEX"]),
    st.integers(1, 2),
    st.integers(37, 300),
)
def test_wav_files_in_a_row_give_their_samples(subtype, container, channels, most):
    content = wav(STEREO[:, :channels], subtype, container)
    expected = soundfile.read(io.BytesIO(content), always_2d=True)[0][:, -1]
    samples, rate = heard(content * 2, most, channel=channels - 1)
    assert rate == 8000
    np.testing.assert_allclose(samples, np.tile(expected, 2), atol=1e-6)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_header_that_was_sent_first_need_not_know_the_length(size):
    content = wav(STEREO)
    samples, _ = heard(content[:40] + struct.pack("<I", size) + content[44:])
    np.testing.assert_allclose(samples, STEREO.mean(axis=1), atol=1e-4)


@given(st.integers(0, 9), st.integers(1, 9))
def test_bare_samples(count, most):
    values = np.arange(1, count + 1, dtype="<i2")
    samples, rate = heard(values.tobytes(), most)
    assert (rate, list(samples * 2**15)) == (16000, list(values))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (wav(STEREO)[:30], "cut short"),
        (wav(STEREO, container="FLAC"), "convert this to WAV"),
        (wav(STEREO)[:12] + wav(STEREO)[36:], "how the samples are stored"),
        (wav(STEREO[:, 0]), "no channel 1"),
    ],
    ids=["cut", "FLAC", "no format", "mono"],
)
def test_mistakes(content, message):
    with pytest.raises(InputError, match=message):
        heard(content, channel=1)

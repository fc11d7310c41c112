"""Audio whose header is wrong or unfinished, or that comes from a pipe or an archive."""

import io
import os
import struct
import threading

import kaldiio
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from nnetbuild.data import mp3_frames
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Audio, read_corpus
from nnetbuild.errors import InputError
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.recorded import record_options
from tests.support.commands import refused, run_ok
from tests.support.shards import shard

RATE = 16000
NOISE = np.random.default_rng(0).integers(-9999, 9999, RATE, np.int16)
STEREO = np.column_stack([NOISE, NOISE[::-1]])
KINDS = ["WAV PCM_16", "FLAC PCM_16", "OGG VORBIS", "OGG OPUS", "MP3 MPEG_LAYER_III"]
ID3 = b"ID3\x03\x00\x00\x00\x00\x00\x0a" + b"\xff\xfb\x90\x00".ljust(10, b"\0")


def encoded(samples, kind="WAV PCM_16", rate=RATE):
    file = io.BytesIO()
    container, subtype = kind.split()
    soundfile.write(file, samples, rate, subtype, format=container)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, *stretch):
        (tmp_path / "a").write_bytes(content)
        return AudioReader().read(Audio(tmp_path / "a", *stretch))[0]

    return read


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files_are_read_whole(kind, read, caplog):
    files = [encoded(NOISE, kind), encoded(NOISE[:8000] // 2, kind), encoded(STEREO, kind)]
    if kind.startswith("MP3"):
        files = [ID3 + file + b"TAG".ljust(128) for file in files]
    expected = np.concatenate([read(file) for file in files])
    np.testing.assert_allclose(read(b"".join(files)), expected, atol=0.1)
    np.testing.assert_allclose(read(b"".join(files), 0.5, 2), expected[8000:32000], atol=0.1)
    assert not caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files_may_differ_in_rate(kind, read):
    assert len(read(encoded(NOISE, kind, 8000) + encoded(NOISE, kind))) == 3 * RATE


@pytest.mark.parametrize("rate", [16000, 44100])
def test_an_mp3_that_does_not_state_its_length_is_read_whole(rate, read, caplog):
    # Its first frames are the largest, so a guess from them falls short.
    stated = encoded(np.append(NOISE, np.zeros(3 * RATE, np.int16)), KINDS[-1], rate)
    unstated = stated[mp3_frames.parse_header(stated[:4]).size :]
    assert 4 * RATE <= len(read(unstated)) < 4.2 * RATE
    assert 8 * RATE <= len(read(stated + unstated)) < 8.2 * RATE
    assert not caplog.text


def test_flac_of_unknown_length(read):
    content = bytearray(encoded(NOISE, "FLAC PCM_16"))
    content[22:26] = bytes(4)
    assert np.array_equal(read(content), NOISE)
    assert np.array_equal(read(content, 0.25, 0.5), NOISE[4000:8000])


def with_sizes(wav, riff_size, data_size):
    return (
        wav[:4] + struct.pack("<I", riff_size) + wav[8:40] + struct.pack("<I", data_size) + wav[44:]
    )


@pytest.mark.parametrize("riff_size", [0, 36, 36 + 2 * RATE, 2**32 - 1])
@pytest.mark.parametrize("samples", [NOISE, 0 * NOISE])
def test_a_wav_whose_header_was_never_finished(riff_size, samples, read):
    assert np.array_equal(read(with_sizes(encoded(samples), riff_size, 0)), samples)


def test_only_audio_after_the_stated_end_is_warned_of(read, caplog):
    notes = b"LIST" + struct.pack("<I", 2000) + bytes(2000)
    assert len(read(encoded(NOISE[:0]) + notes)) == 0
    assert len(read(encoded(NOISE) + notes)) == RATE
    assert not caplog.text
    assert len(read(with_sizes(encoded(NOISE), 1036, 1000))) == 500
    assert "has 31000 bytes more than its header says" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_damage_to_joined_files_is_never_a_crash(kind, read):
    content = 2 * encoded(NOISE[:4000], kind)

    @settings(max_examples=settings().max_examples // 4)
    @given(st.integers(0, len(content)), st.integers(0, 3000), st.binary(max_size=8))
    def check(start, length, replacement):
        try:
            samples = read(content[:start] + replacement + content[start + length :])
        except InputError:
            return
        assert np.isfinite(samples).all()

    check()


@pytest.mark.parametrize("rate", [1, 999, 2**30])
def test_an_absurd_rate_is_refused(rate, read):
    wav = encoded(NOISE)
    with pytest.raises(InputError, match=f"a: the sample rate is given as {rate} Hz"):
        read(wav[:24] + struct.pack("<I", rate) + wav[28:])


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_named_pipe_is_read_once_for_all_its_segments(kind, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "wav.scp").write_text("r pipe\n")
    (tmp_path / "segments").write_text("a r 0 0.5\nb r 0.5 1\n")
    content = encoded(NOISE, kind)
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content], daemon=True).start()
    assert np.array_equal(np.concatenate(samples_in(tmp_path)), NOISE)


def samples_in(data, **options):
    reader = AudioReader()
    return [reader.read(each.audio)[0] for each in read_corpus(data, **options).utterances]


def test_kaldis_archive_of_audio(kaldi, tmp_path):
    for name, samples in (("a", NOISE), ("b", NOISE[:999])):
        (tmp_path / f"{name}.wav").write_bytes(encoded(samples))
    (tmp_path / "in.scp").write_text(f"a {tmp_path}/a.wav\nb {tmp_path}/b.wav\n")
    kaldi("wav-copy", f"scp:{tmp_path}/in.scp", f"ark,scp:{tmp_path}/x.ark,{tmp_path}/wav.scp")
    first, second = samples_in(tmp_path)
    assert np.array_equal(first, NOISE)
    assert np.array_equal(second, NOISE[:999])


def test_kaldiios_archive_of_flac(tmp_path):
    kaldiio.save_ark(
        str(tmp_path / "x.ark"),
        {"a": (RATE, NOISE), "b": (RATE, -NOISE)},
        scp=str(tmp_path / "wav.scp"),
        write_function="soundfile",
        write_kwargs={"format": "flac"},
    )
    assert np.array_equal(samples_in(tmp_path), [NOISE, -NOISE])


def test_channels(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "a.wav").write_bytes(encoded(STEREO))
    (data / "wav.scp").write_text("r a.wav\n")
    assert np.array_equal(samples_in(data, channel=1), [STEREO[:, 1]])
    message = refused("features", "--data", data, "--dir", tmp_path / "out", "--channel=2")
    assert "a.wav: there is no channel 2" in message

    (data / "segments").write_text("a r 0 0.5\n")
    assert np.array_equal(
        samples_in(shard(data, tmp_path / "both", count=1), channel=1), [STEREO[:8000, 1]]
    )

    (data / "segments").write_text("a r 0 -1 1\nb r 0 -1 0\n")
    assert np.array_equal(samples_in(data), STEREO.T[::-1])
    assert np.array_equal(samples_in(shard(data, tmp_path / "each", count=1)), STEREO.T[::-1])
    message = refused("features", "--data", data, "--dir", tmp_path / "out", "--channel=1")
    assert "segments:2: utterance 'b' is on channel 0" in message


@pytest.mark.parametrize(
    ("conf", "channel"), [("", 0), ("--channel=-1", 0), ("--channel=1", 1), (None, None)]
)
def test_a_conf_for_kaldi_takes_one_channel_and_is_remembered(conf, channel, kaldi, tmp_path):
    wanted = STEREO[:, channel] if conf is not None else STEREO.mean(axis=1)
    (tmp_path / "two.wav").write_bytes(encoded(STEREO))
    soundfile.write(tmp_path / "one.wav", wanted / 2**15, RATE, "FLOAT")
    (tmp_path / "wav.scp").write_text(f"one {tmp_path}/one.wav\ntwo {tmp_path}/two.wav\n")
    path = tmp_path / "mfcc.conf"
    if conf is None:
        record_options(FeatureOptions(type="mfcc", dither=0), tmp_path)
    else:
        path.write_text(f"--dither=0\n{conf}\n")
    (tmp_path / "segments").write_text("one one 0 1 0\ntwo two 0 1\n")
    run_ok("features", "--data", tmp_path, "--dir", tmp_path / "out", "--mfcc-config", path)
    features = dict(kaldiio.load_ark(f"{tmp_path}/out/feats.ark"))
    assert np.allclose(features["two"], features["one"], atol=1e-3)
    recorded = tmp_path / "out/conf/mfcc.conf"
    assert FeatureOptions.read(recorded, "mfcc").channel == channel
    online = "online2-wav-dump-features", f"--mfcc-config={recorded}"  # It has no --channel.
    kaldi(*online, "ark:echo two two |", f"scp:{tmp_path}/wav.scp", "ark:/dev/null")

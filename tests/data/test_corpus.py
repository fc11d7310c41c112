"""Reading a corpus in each format, and its audio."""

import json
import re

import numpy as np
import pytest
import soundfile
import soxr

from nnetbuild.data.corpus import FORMATS, Audio, Utterance, read_corpora, read_corpus
from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import Place
from tests.support.commands import refused, run_ok
from tests.support.shards import SAMPLES, features_of, one_recording


@pytest.fixture
def data(tmp_path):
    return one_recording(tmp_path / "data")


def test_other_forms_of_the_same_audio_give_the_same_features(data):
    expected = features_of(data)["a"]
    soundfile.write(data / "with space.flac", np.stack([SAMPLES] * 2, axis=1), 16000)
    for entry in ("a.wav", "with space.flac", f"cat {data}/a.wav |"):
        (data / "wav.scp").write_text(f"\r\na\t{entry} \r\n", encoding="utf-16")
        assert np.array_equal(features_of(data)["a"], expected)

    manifest = data / "manifest.jsonl"
    manifest.write_text(json.dumps({"audio_filepath": "a.wav", "duration": 1, "text": "HI"}))
    run_ok("features", "--data", manifest, "--dir", data.parent / "m")
    assert np.array_equal(dict(read_table(f"scp:{data.parent}/m/feats.scp"))["a"], expected)

    soundfile.write(data / "48k.wav", soxr.resample(SAMPLES, 16000, 48000), 48000)
    (data / "wav.scp").write_text("a 48k.wav\n")
    np.testing.assert_allclose(features_of(data)["a"][:, :38], expected[:, :38], atol=0.1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "a missing.wav", "wav.scp:1: utterance 'a': missing.wav: cannot be read"),
        ("wav.scp", "a text", "wav.scp:1: utterance 'a': .* not readable audio"),
        ("wav.scp", "a a.wav\na a.wav", "wav.scp:2: 'a' is repeated from line 1"),
        ("wav.scp", "a exit 4 |", "wav.scp:1: .*exit status 4"),
        ("utt2spk", "b s", "wav.scp:1: utterance 'a' has no speaker"),
        ("segments", "u a 0.5 9", "segments:1: utterance 'u': .*past the end"),
        ("segments", "u b 0 1", "segments:1: .*'b' is not in wav.scp"),
        ("segments", "u a 0,1 1", "segments:1: .*must be a number"),
    ],
)
def test_mistakes_name_their_line_and_leave_nothing(name, text, message, data):
    (data / name).write_text(text)
    assert re.search(message, refused("features", "--data", data, "--dir", data.parent / "out"))
    assert not list(data.parent.glob("out/*"))


def test_a_command_in_a_manifest_is_never_run(data):
    (data / "m.jsonl").write_text(json.dumps({"audio_filepath": f"touch {data}/ran |"}))
    assert "cannot be read" in refused(
        "features", "--data", data / "m.jsonl", "--dir", data / "out"
    )
    assert not (data / "ran").exists()


@pytest.mark.parametrize("name", ["a |", "a:12", "a[0:1]"])
def test_a_manifest_names_only_files(name, data):
    (data / "a.wav").rename(data / name)
    (data / "m.jsonl").write_text(json.dumps({"audio_filepath": name}))
    [utterance] = read_corpus(data / "m.jsonl").utterances
    assert utterance.audio == Audio(data / name)


def test_a_new_format_is_one_class(data, monkeypatch):
    class SingleRecording(CorpusFormat):
        @staticmethod
        def recognizes(path):
            return path.suffix == ".wav"

        def utterances(self, path):
            yield Utterance(path.stem, path.stem, Place(str(path), 1), audio=Audio(path))

    monkeypatch.setattr("nnetbuild.data.corpus.FORMATS", [SingleRecording, *FORMATS])
    recording, directory = read_corpora([data / "a.wav", data])
    assert recording.utterances[0].audio == directory.utterances[0].audio


def test_pipes_can_be_forbidden(data):
    (data / "wav.scp").write_text(f"a touch {data}/ran; cat {data}/a.wav |\n")
    command = "features", "--data", data, "--dir", data / "out"
    assert "wav.scp:1: the entry" in refused(*command, "--no-pipes")
    assert not (data / "ran").exists()
    run_ok(*command)
    assert (data / "ran").exists()

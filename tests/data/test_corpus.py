"""Reading a corpus in each format, and its audio."""

import json
import re

import numpy as np
import pytest
import soundfile
import soxr

from nnetbuild.data.corpus import FORMATS, Audio, Utterance, read_corpora, read_corpus
from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.errors import InputError
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import Place
from tests.support.commands import refused, run_ok
from tests.support.files import write_matrices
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


@pytest.mark.parametrize(("table", "used"), [("m.jsonl", "data/a.wav"), ("", "a.wav")])
def test_a_path_with_two_meanings_names_both(table, used, data, monkeypatch, caplog):
    (data / "m.jsonl").write_text(json.dumps({"audio_filepath": "a.wav"}))
    (data / "wav.scp").write_text("a a.wav\n")
    monkeypatch.chdir(data.parent)
    read_corpus(data / table)
    assert not caplog.text
    (data.parent / "a.wav").touch()
    assert read_corpus(data / table).utterances[0].audio == Audio(data.parent / used)
    assert f"{data}/a.wav" in caplog.text
    assert f"{data.parent}/a.wav" in caplog.text


@pytest.mark.parametrize(
    ("own", "other"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")], ids=["composed", "decomposed"]
)
def test_ids_match_however_their_accents_are_stored(own, other, data):
    tables = {
        "wav.scp": f"{other} a.wav",
        "segments": f"{own}1 {own} 0 0.5\n{own}2 {own} 0.5 1",
        "text": f"{other}1 HI\n{own}2 HO",
        "utt2spk": f"{other}1 {own}\n{other}2 {other}",
        "hypotheses": f"{own}1 HI\n{other}2 HO",
    }
    for name, text in tables.items():
        (data / name).write_text(text)
    found = [(each.id, each.speaker, each.words) for each in read_corpus(data).utterances]
    assert found == [(f"{own}1", own, ("HI",)), (f"{own}2", own, ("HO",))]
    assert "0.00" in run_ok("score", data / "text", data / "hypotheses").out.split()[1]


@pytest.mark.parametrize("name", ["utt2spk", "spk2utt"])
def test_an_empty_table_of_speakers_is_refused(name, data):
    (data / "utt2spk").unlink(missing_ok=True)
    (data / name).write_text("\n")
    assert f"{name}: it is empty" in refused("features", "--data", data, "--dir", data / "out")


def test_an_scp_that_is_cut_inside_its_last_offset(tmp_path):
    write_matrices(tmp_path / "feats.ark", {"a": np.ones((1, 1)), "b": np.zeros((1, 1))})
    script = tmp_path / "feats.scp"
    whole = script.read_text().rstrip()
    script.write_text(whole)
    assert len(read_corpus(tmp_path).utterances) == 2
    script.write_text(whole[:-1])
    assert len({line.split()[1] for line in whole[:-1].splitlines()}) == 1  # It points at a's.
    for read in (lambda: read_corpus(tmp_path), lambda: list(read_table(f"scp:{script}"))):
        with pytest.raises(InputError, match=":2: the file seems cut"):
            read()

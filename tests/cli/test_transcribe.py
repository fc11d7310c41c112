"""`transcribe` on pipes, corpora and bad files."""

import io
import json
import os
import sys

import numpy as np
import pytest
import soundfile

from nnetbuild.io.atomic import write_lines
from tests.support.commands import refused, run, run_ok
from tests.support.published import recordings_in

pytestmark = pytest.mark.xdist_group("published")
SAID = "ERASE C Q Q F SEVEN"


@pytest.fixture(scope="module")
def model(published):
    return published.v1


@pytest.fixture(scope="module")
def recording(an4_test):
    return list(recordings_in(an4_test).values())[1]


@pytest.fixture(scope="module")
def twice(recording):
    samples = soundfile.read(recording, dtype="int16")[0]
    return np.concatenate([samples, np.zeros(32000, np.int16), samples])


@pytest.fixture
def give_input(monkeypatch):
    def give(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))

    return give


def as_wav(samples, rate=16000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return file.getvalue()


def test_a_stream_prints_each_utterance(model, twice, give_input):
    give_input(twice.tobytes())
    assert run_ok("transcribe", model, "-", "--stream").out.splitlines() == [SAID, SAID]
    give_input(np.repeat(twice, 3).tobytes())
    assert run_ok("transcribe", model, "-", "--stream", "--sample-rate=48000").out.count("\n") == 2
    give_input(as_wav(np.column_stack([0 * twice, twice])))
    patient = [f"--endpoint.rule{number}.min-trailing-silence=9" for number in (2, 3, 4)]
    joined = run_ok("transcribe", model, "-", "--stream", "--channel=1", *patient).out
    assert joined == f"{SAID} {SAID}\n"


def test_a_streams_subtitles_are_one_file(model, twice, give_input):
    give_input(as_wav(twice))
    header, *cues, _ = run_ok("transcribe", model, "-", "--stream", "--format=vtt").out.split(
        "\n\n"
    )
    assert header == "WEBVTT"
    assert [cue.splitlines()[::2] for cue in cues] == [["1", SAID], ["2", SAID]]
    assert cues[1].splitlines()[1].startswith("00:00:0")


def test_what_was_heard_is_printed_before_a_mistake(model, recording, twice, give_input):
    give_input(recording.read_bytes() + as_wav(twice, 8000))
    status, out, err = run("transcribe", model, "-", "--stream")
    assert (status, out.strip()) == (2, SAID)
    assert err.endswith("standard input: the sample rate changes from 16000 to 8000 Hz\n")


def test_a_file_may_be_a_pipe(model, recording):
    reading, writing = os.pipe()
    os.write(writing, as_wav(soundfile.read(recording, dtype="int16", frames=22000)[0]))
    os.close(writing)
    assert run_ok("transcribe", model, f"/dev/fd/{reading}").out.startswith("ERASE")
    os.close(reading)


def test_the_other_files_are_done_despite_bad_ones(model, recording, tmp_path):
    (tmp_path / "bad.wav").write_text("no audio")
    status, out, err = run("transcribe", model, tmp_path / "bad.wav", "absent.wav", recording)
    assert (status, out) == (2, f"{recording}\t{SAID}\n")
    assert "bad.wav is not readable audio" in err
    assert "absent.wav: cannot be read" in err


def test_a_corpus_gives_a_line_for_each_utterance(model, recording, tmp_path):
    (tmp_path / "bad.wav").write_text("no audio")
    write_lines(tmp_path / "wav.scp", [f"a {tmp_path}/bad.wav", f"b {recording}"])
    status, out, err = run("transcribe", model, tmp_path)
    assert (status, out) == (2, f"b {SAID}\n")
    assert "wav.scp:1: utterance 'a'" in err
    write_lines(tmp_path / "m.jsonl", [json.dumps({"id": "c", "audio_filepath": str(recording)})])
    record = json.loads(run_ok("transcribe", model, tmp_path / "m.jsonl", "--format=json").out)
    assert (record["id"], record["text"]) == ("c", SAID)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sample-rate=8000"], "applies only with --stream"),
        (["--endpoint.silence-phones=1"], "applies only with --stream"),
        (["--stream", "--device=cuda"], "runs on the CPU"),
        (["--stream", "other.wav"], "one pipe or file"),
        (["--stream", "--sample-rate=8000"], "its header says 16000 Hz"),
        (["--stream", "--endpoint.rule1.max-relative-cost=x"], "must be a number"),
        (["--format=vtt", "other.wav"], "of one recording"),
    ],
)
def test_no_option_is_ignored(options, message, model, recording):
    assert message in refused("transcribe", model, recording, *options)

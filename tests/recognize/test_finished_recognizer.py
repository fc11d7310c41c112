"""Transcribing and aligning with the demo's finished model."""

import json
import re
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import soxr

import nnetbuild
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO

pytestmark = [pytest.mark.xdist_group("demo"), pytest.mark.slow]
CORPUS = DEMO / "corpus"


class Spoken(NamedTuple):
    words: tuple[str, ...]
    samples: np.ndarray
    rate: int


@pytest.fixture(scope="module")
def speech():
    """One speaker's utterances, each with its words, samples and rate."""
    reader = AudioReader()
    corpus = read_corpus(CORPUS / "test")
    return [
        Spoken(u.words, *reader.read(u.audio))
        for u in corpus.utterances
        if u.speaker == "synth_john"
    ]


@pytest.fixture(scope="module")
def transcriber(demo_work):
    return nnetbuild.Transcriber(demo_work, device="cpu")


def test_a_long_recording_gets_its_words_at_their_times(transcriber, speech):
    rate = speech[0].rate
    parts = speech * 2
    words = transcriber(np.concatenate([samples for _, samples, _ in parts]) / 2**15, rate)
    ends = np.cumsum([len(samples) / rate for _, samples, _ in parts])
    assert ends[-1] > 40
    heard = {
        n: [w.word for w in words if np.searchsorted(ends, (w.start + w.end) / 2) == n]
        for n in range(len(parts))
    }
    said = {number: part.words for number, part in enumerate(parts)}
    assert score(said, heard, ScoreSettings()).wer < 15
    assert all(0.03 < word.end - word.start < 1.5 and 0 < word.confidence <= 1 for word in words)
    assert transcriber(np.zeros(10, np.int16), 8000) == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a b.wav", {"subtype": "PCM_24"}),
        ("a b.wav", {"subtype": "FLOAT"}),
        ("a b.wav", {"subtype": "ULAW"}),
        ("é.flac", {}),
        ("é.ogg", {}),
        ("é.mp3", {}),
        ("a.sph", {"format": "NIST"}),
    ],
)
def test_any_kind_of_audio_gives_the_same_words(name, options, transcriber, speech, tmp_path):
    samples = np.concatenate([part.samples for part in speech[:3]]) / 2**16
    rate = speech[0].rate
    stereo = soxr.resample(np.column_stack([samples, samples]), rate, 22050)
    soundfile.write(tmp_path / name, stereo, 22050, **options)
    expected = transcriber(samples, rate)
    heard = transcriber(tmp_path / name)
    assert [word.word for word in heard] == [word.word for word in expected]


def test_the_formats_of_transcribe_agree(demo_work):
    audio = CORPUS / "test/synth_john.opus"
    text, record, ctm, srt = (
        run_ok("transcribe", demo_work / "model", audio, f"--format={name}").out
        for name in ("text", "json", "ctm", "srt")
    )
    assert [word["word"] for word in json.loads(record)["words"]] == text.split()
    assert [line.split()[4] for line in ctm.splitlines()] == text.split()
    assert " ".join(cue.splitlines()[2] for cue in srt.split("\n\n")[:-1]) == text.strip()
    assert "no such file" in refused("transcribe", demo_work, "absent.wav")
    assert "not readable audio" in refused("transcribe", demo_work, CORPUS / "lm.arpa")
    with pytest.raises(nnetbuild.InputError, match="did you mean 'beam'"):
        nnetbuild.Transcriber(demo_work, bean=3)


def test_alignments_as_ctm_and_textgrids(demo_work, tmp_path):
    paths = f"--model={demo_work}/model/final.mdl", f"--lang={demo_work}/lang", f"--dir={tmp_path}"
    run_ok("align", *paths, f"--data={CORPUS}/test", "--ctm", "--textgrid", "--threads=1")
    utterance = read_corpus(CORPUS / "test").utterances[0]
    rows = [
        line.split() for line in (tmp_path / "words.ctm").open() if line.startswith(utterance.id)
    ]
    assert tuple(row[4] for row in rows) == utterance.words
    grid = (tmp_path / f"textgrids/{utterance.id}.TextGrid").read_text()
    for tier in grid.split("    item [")[1:]:
        intervals = re.findall(r"xmin = (\S+)\s+xmax = (\S+)\s+text", tier)
        assert f"size = {len(intervals)}\n" in tier
        assert [start for start, _ in intervals] == ["0.000", *(end for _, end in intervals[:-1])]
    assert f"xmin = {rows[0][2]}0" in grid

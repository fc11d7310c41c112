"""Files as people save them give the clean file's result, in every format that is read."""

import json
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import soxr

import nnetbuild
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Audio, read_corpus
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.graph.grammar import arpa_to_fst
from nnetbuild.io.flags import read_flags
from nnetbuild.io.tables import read_table
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.text.lexicon import read_lexicon
from tests.support.commands import refused, run_ok

WORDS = {"<eps>": 0, "café": 1, "да": 2, "你好": 3, "#0": 4, "<s>": 5, "</s>": 6}


def utterances(path):
    return [
        (utterance.id, utterance.speaker, utterance.words, utterance.audio)
        for utterance in read_corpus(path, allow_pipes=True).utterances
    ]


def network_facts(path):
    net = nnetbuild.load(path)
    return net.inputs, net.outputs, net.left_context, net.num_parameters, sorted(net.components)


class Format(NamedTuple):
    """A format's files, and a function that reads the first. In them, % is a space in a value."""

    files: dict[str, str]
    read: Callable
    lines_in_any_order: bool


FORMATS = {
    "data directory": Format(
        {
            "wav.scp": "r1 my%talk.wav\nr2 cat%b.wav%|\n",
            "segments": "a r1 0 1.5\nb r1 1.5 2\nc r2 0 1\n",
            "text": "a café да\nb 你好\nc да да\n",
            "utt2spk": "a ann\nb ann\nc bo\n",
        },
        lambda path: utterances(path.parent),
        lines_in_any_order=True,
    ),
    "manifest": Format(
        {
            "m.jsonl": '{"audio_filepath": "my%talk.wav", "duration": 1, "text": "café%да"}\n'
            '{"audio_filepath": "b.wav", "text": "你好"}\n'
        },
        utterances,
        lines_in_any_order=True,
    ),
    "lexicon": Format(
        {
            "l.dict": ";;; A comment\ncafé K AE F EY\ncafé(2) K AH F EY # French\n"
            "да D AA\n你好 N IY\n"
        },
        read_lexicon,
        lines_in_any_order=True,
    ),
    "ARPA": Format(
        {
            "lm.arpa": "\\data\\\nngram 1=5\nngram 2=1\n\\1-grams:\n-99 <s> -0.1\n-1 </s>\n"
            "-0.5 café -0.2\n-0.6 да\n-0.7 你好\n\\2-grams:\n-0.1 café да\n\\end\\\n"
        },
        lambda path: arpa_to_fst(path, WORDS).to_bytes(),
        lines_in_any_order=False,
    ),
    "YAML": Format(
        {
            "r.yaml": "net: my%net.config # café\ndata:\n  train: да\n  test: b\n  lexicon: l\n"
            "  lm: m\ntrain:\n  epochs: 3\n"
        },
        lambda path: read_recipe(path, path.parent / "work"),
        lines_in_any_order=False,
    ),
    "config": Format(
        {
            "n.config": "input-node name=input dim=2 # café да\n"
            "component name=a type=AffineComponent input-dim=4 output-dim=3\n"
            "component-node name=a component=a input=Append(Offset(input, -1), input)\n"
            "output-node name=output input=a\n"
        },
        network_facts,
        lines_in_any_order=True,
    ),
    "xconfig": Format(
        {
            "n.xconfig": "input name=input dim=2\n"
            "output-layer name=output input=Append(-1, 0) dim=3\n"
        },
        network_facts,
        lines_in_any_order=False,
    ),
    "feature options": Format(
        {"mfcc.conf": "--num-ceps=9 # café\n--use-energy=false\n"},
        lambda path: FeatureOptions.read(path, "mfcc"),
        lines_in_any_order=True,
    ),
    "cmvn_opts": Format(
        {"cmvn_opts": "--norm-means=true --norm-vars=true\n"},
        lambda path: read_flags(path, CmvnOptions),
        lines_in_any_order=True,
    ),
}
FORMS = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "tabs": lambda text: text.replace("  ", "\t").replace(" ", "\t").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "spaces at the ends": lambda text: text.replace("\n", " \t\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "unsorted": lambda text: "".join(reversed(text.splitlines(keepends=True))).encode(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_text(name, tmp_path):
    files, read, lines_in_any_order = FORMATS[name]
    folder = tmp_path / "my files"
    folder.mkdir()
    results = {}
    for form, save in {"clean": str.encode, **FORMS}.items():
        for file, text in files.items():
            saved = save(text) if lines_in_any_order or form != "unsorted" else text.encode()
            (folder / file).write_bytes(saved.replace(b"%", b" "))
        results[form] = read(folder / next(iter(files)))
    assert results == dict.fromkeys(results, results["clean"])


TONES = sum(0.2 * np.sin(2 * np.pi * hertz * np.arange(16000) / 16000) for hertz in (300, 1100))
LOSSLESS = [f"WAV {kind}" for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")]
LOSSLESS += ["WAVEX PCM_24", "RF64 PCM_16", "FLAC PCM_16", "FLAC PCM_24", "NIST PCM_16"]
LOSSY = [f"WAV {kind}" for kind in ("PCM_U8", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610")]
LOSSY += ["NIST ULAW", "OGG VORBIS", "OGG OPUS", "MP3 MPEG_LAYER_III"]


@pytest.mark.parametrize("kind", LOSSLESS + LOSSY)
def test_audio(kind, tmp_path, caplog):
    container, subtype = kind.split()
    channels = TONES if subtype == "GSM610" else np.column_stack([1.5 * TONES, 0.5 * TONES])
    soundfile.write(tmp_path / "a", channels, 16000, subtype, format=container)
    for start, end in ((0, None), (0.25, 0.75)):
        samples, rate = AudioReader().read(Audio(tmp_path / "a", start, end))
        expected = 32768 * TONES[int(16000 * start) : int(16000 * (end or 1))]
        error = np.std(samples[: len(expected)] - expected) / np.std(expected)
        assert rate == 16000
        assert error < (0.2 if kind in LOSSY else 2e-4)
    assert not caplog.text


def test_one_corpus_may_mix_rates(tmp_path):
    lines = []
    for rate in (16000, 8000, 44100):
        soundfile.write(tmp_path / f"{rate}.wav", soxr.resample(TONES, 16000, rate), rate)
        lines.append(json.dumps({"audio_filepath": f"{rate}.wav"}))
    (tmp_path / "m.jsonl").write_text("\n".join(lines))
    run_ok("features", "--data", tmp_path / "m.jsonl", "--dir", tmp_path / "out")
    features = dict(read_table(f"scp:{tmp_path}/out/feats.scp"))
    is_loud = features["16000"] > features["16000"].max() - 5
    for rate in ("8000", "44100"):
        np.testing.assert_allclose(features[rate][is_loud], features["16000"][is_loud], atol=0.05)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "NIST", "OGG", "MP3"])
def test_truncated_audio_is_named(container, tmp_path, caplog):
    noise = np.random.default_rng(0).normal(size=48000) / 10
    path = tmp_path / "cut"
    soundfile.write(path, noise, 16000, format=container)
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 3])
    assert 0 < len(AudioReader().read(Audio(path))[0]) < len(noise)
    assert f"{path} is truncated" in caplog.text


def test_a_wav_that_was_written_to_a_pipe_is_not_called_truncated(tmp_path, caplog):
    path = tmp_path / "a.wav"
    soundfile.write(path, TONES, 16000)
    path.write_bytes(path.read_bytes()[:40] + b"\x00\xf0\xff\x7f" + path.read_bytes()[44:])
    assert len(AudioReader().read(Audio(path))[0]) == len(TONES)
    assert not caplog.text


def test_compressed_sphere_is_named_with_its_remedy(tmp_path):
    header = b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    (tmp_path / "a.sph").write_bytes(header.ljust(2000))
    (tmp_path / "wav.scp").write_text("a a.sph\n")
    assert "sph2pipe" in refused("features", "--data", tmp_path, "--dir", tmp_path / "out")

"""Streams, on models that are made from Kaldi's chain model of AN4."""

import gc
import re
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.io.atomic import write_lines
from nnetbuild.native.packed_layer import PackedLayer
from nnetbuild.nnet.files.sources import load, save
from tests.support.paths import ROOT
from tests.support.published import recordings_in

pytestmark = pytest.mark.xdist_group("published")
RATE = 16000
NO_ENDPOINTS = {f"rule{number}.min-utterance-length": "inf" for number in range(1, 6)}


@pytest.fixture(scope="module")
def transcriber(published):
    return nnetbuild.Transcriber(published.v2_static)


@pytest.fixture(scope="module")
def utterances(an4_test):
    paths = list(recordings_in(an4_test).values())[:4]
    return [soundfile.read(path, dtype="int16")[0] for path in paths]


def room_noise(seconds):
    return np.random.default_rng(0).normal(0, 10, round(seconds * RATE)).astype(np.int16)


def zeros(seconds):
    return np.zeros(round(seconds * RATE), np.int16)


@pytest.fixture(scope="module")
def talk(utterances):
    """Three utterances, with noise and then digital silence between them."""
    first, second, third, _ = utterances
    return np.concatenate([first, room_noise(1), second, zeros(1), third])


def streamed(transcriber, pieces, **options):
    stream = transcriber.stream(**options)
    return [word for piece in pieces for word in stream.accept(piece)] + stream.finish()


def spelled(words):
    return [word.word for word in words]


@pytest.fixture(scope="module")
def words_of_talk(transcriber, talk):
    return streamed(transcriber, [talk])


@settings(max_examples=8)
@given(st.lists(st.floats(0, 1), max_size=60))
@example(list(np.linspace(0, 1, 700)))
def test_words_do_not_depend_on_how_the_bytes_are_cut(transcriber, talk, words_of_talk, cuts):
    encoded = talk.tobytes()
    bounds = sorted(round(cut * len(encoded)) for cut in [0, *cuts, 1])
    heard = streamed(transcriber, [encoded[start:end] for start, end in pairwise(bounds)])
    assert len(heard) > 10
    assert [word[:3] for word in heard] == [word[:3] for word in words_of_talk]
    confidences = [word.confidence for word in words_of_talk]
    assert [word.confidence for word in heard] == pytest.approx(confidences, abs=0.002)


def test_floats_and_other_rates_give_the_same_words(transcriber, talk, words_of_talk):
    floats = talk / 2**15
    assert streamed(transcriber, [floats[:, None]]) == words_of_talk
    pieces = np.array_split(soxr.resample(floats, RATE, 44100), 50)
    assert spelled(streamed(transcriber, pieces, sample_rate=44100)) == spelled(words_of_talk)


@pytest.mark.parametrize("silence", [room_noise, zeros])
@pytest.mark.parametrize("wait", [0.5, 1.2])
def test_a_word_is_final_soon_after_its_endpoint(silence, wait, transcriber, utterances):
    rule = {"rule2.min-utterance-length": 0, "rule2.min-trailing-silence": wait}
    stream = transcriber.stream(endpoint=NO_ENDPOINTS | rule | {"rule2.max-relative-cost": "inf"})
    samples = np.concatenate([utterances[1], silence(3)])
    piece = RATE // 50
    for end in range(piece, len(samples), piece):
        partial = stream.partial
        if words := stream.accept(samples[end - piece : end]):
            break
    assert -0.03 <= end / RATE - (words[-1].end + wait) <= 0.3
    assert spelled(partial) == spelled(words)
    assert all(0 < word.confidence <= 1 for word in partial + words)
    assert stream.partial == []


def test_digital_silence_only_delays_the_words(transcriber, utterances):
    plain = streamed(transcriber, [utterances[1]])
    padded = streamed(transcriber, [zeros(2), utterances[1], zeros(2)])
    assert spelled(padded) == spelled(plain)
    assert [word.start - 2 for word in padded] == pytest.approx([word.start for word in plain])
    assert streamed(transcriber, [zeros(30)]) == streamed(transcriber, []) == []


def test_streams_in_several_threads_share_a_model(transcriber, utterances):
    def words_in(samples):
        return streamed(transcriber, np.array_split(samples, 20))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(words_in, utterances * 2))
    assert together == list(map(words_in, utterances)) * 2


def test_no_frame_is_computed_twice(transcriber, utterances, monkeypatch):
    counts = []
    apply = PackedLayer.apply

    def counted(layer, *arguments):
        counts[-1] += arguments[-1]
        apply(layer, *arguments)

    monkeypatch.setattr(PackedLayer, "apply", counted)
    noise = room_noise(9)
    for samples in (noise[: 3 * RATE], noise[: 6 * RATE], np.resize(utterances[1], 9 * RATE)):
        counts.append(0)
        streamed(transcriber, np.array_split(samples, 40))
    # Speech has more steps and endpoints than noise, and each 3 s adds the same work all the same.
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0


@pytest.mark.slow
def test_a_stream_holds_no_more_as_it_goes_on(transcriber, talk):
    stream = transcriber.stream()
    held = []
    tracemalloc.start()
    try:
        for _ in range(6):
            for piece in np.array_split(np.concatenate([talk, room_noise(2)]), 10):
                stream.accept(piece)
            stream.accept(zeros(6))  # So that each is measured between two utterances.
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[1] < 50_000


def test_a_directory_rescores_its_streams(published, utterances, tmp_path):
    shutil.copytree(published.v2_rescore, tmp_path / "plain", ignore=lambda *_: ["rescore"])
    models = [nnetbuild.Transcriber(path) for path in (published.v2_rescore, tmp_path / "plain")]
    rescored, plain = (streamed(model, utterances) for model in models)
    assert rescored != plain
    assert len(rescored) == pytest.approx(len(plain), abs=2)


def test_an_unused_rnnlm_is_mentioned(published, tmp_path, caplog):
    shutil.copytree(published.v1, tmp_path / "model")
    (tmp_path / "model/rnnlm").mkdir()
    nnetbuild.Transcriber(tmp_path / "model")
    assert "rnnlm is not used" in caplog.text


def model_with(layers, an4, folder, cmvn="--norm-means=false"):
    """Return a Transcriber with AN4's graph, and a random network of these xconfig lines."""
    transitions = load(an4 / "chain/final.mdl").transitions
    output = f"dim={transitions.num_pdfs} include-log-softmax=false param-stddev=1"
    lines = ["input name=input dim=40", *layers, f"output-layer name=output {output}"]
    write_lines(folder / "net.xconfig", lines)
    torch.manual_seed(0)
    network = load(folder / "net.xconfig")
    network.transitions = transitions
    save(network, folder / "final.mdl")
    shutil.copytree(an4 / "chain/graph", folder / "graph")
    shutil.copy(an4 / "lang/phones.txt", folder)
    shutil.copy(an4 / "conf/mfcc_hires.conf", folder / "mfcc.conf")
    write_lines(folder / "cmvn_opts", [cmvn])
    write_lines(folder / "frame_subsampling_factor", ["3"])
    return nnetbuild.Transcriber(folder, device="cpu")


NORMALIZED = "relu-renorm-layer name=top dim=16"
CONVOLUTION = "height-in=40 height-out=40 time-offsets=-1,0,1 height-offsets=-1,0,1"


@pytest.mark.parametrize(
    "layer",
    [
        "relu-renorm-layer name=tdnn input=Append(-2,0,2) dim=16",
        f"conv-relu-layer name=cnn {CONVOLUTION} num-filters-out=2",
        "fast-lstm-layer name=lstm cell-dim=16 delay=-3",
    ],
)
def test_each_kind_of_network_streams_as_it_does_a_file(layer, an4, utterances, tmp_path):
    model = model_with([layer, NORMALIZED], an4, tmp_path)
    heard = streamed(model, np.array_split(utterances[1], 17), endpoint=NO_ENDPOINTS)
    assert heard
    assert [word[:3] for word in heard] == [word[:3] for word in model(utterances[1], RATE)]


@pytest.mark.parametrize(
    ("layer", "cmvn", "setting"),
    [
        (NORMALIZED, "--norm-means=true", "--norm-means=false"),
        ("fast-lstm-layer name=lstm cell-dim=8 delay=3", "--norm-means=false", "delay=-3"),
    ],
)
def test_a_refusal_names_the_setting_that_would_help(layer, cmvn, setting, an4, tmp_path):
    with pytest.raises(nnetbuild.InputError, match=f"cannot stream.*{setting}"):
        model_with([layer], an4, tmp_path, cmvn).stream()


def test_the_manuals_example(published, utterances, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/streaming.md").read_text(), re.S)
    names = {"microphone": np.array_split(utterances[1], 9)}
    exec(example.replace("exp/mine", str(published.v1)), names)
    assert "ERASE" in capsys.readouterr().out
    assert spelled(names["words"])[-1] == "SEVEN"


def test_mistakes(transcriber):
    with pytest.raises(nnetbuild.InputError, match="sample rate is given as 16 Hz"):
        transcriber.stream(16)
    with pytest.raises(nnetbuild.InputError, match=r"did you mean 'rule2\.min-trailing-silence'"):
        transcriber.stream(endpoint={"rule2.min-trailing-silense": 1})
    stream = transcriber.stream()
    for samples in (np.zeros((9, 2)), np.zeros(9, np.int32), np.full(9, np.nan)):
        with pytest.raises(nnetbuild.InputError, match="one channel of finite floats"):
            stream.accept(samples)
    assert stream.finish() == stream.finish() == []
    with pytest.raises(nnetbuild.InputError, match="finished"):
        stream.accept(b"")

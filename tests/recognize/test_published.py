"""Vosk's and Kaldi's directories, as they are published, in every command."""

import os
import shutil
import zipfile

import numpy as np
import pytest
import soundfile
import soxr

import nnetbuild
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.tables import read_table
from tests.support.commands import refused, run, run_ok
from tests.support.files import merged
from tests.support.lookahead import make_lookahead_graph
from tests.support.published import (
    kaldi_online_words,
    recordings_in,
    share_of_same_words,
    write_online_confs,
)
from tests.support.real_vosk import vosk_results, vosk_words

VOSK_LAYOUTS = ["v1", "v2_static", "v2_lookahead", "v2_rescore", "v2_pitch"]
CYRILLIC = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "абцдефгхийклмнопщрстувшжыз")


@pytest.fixture(scope="module")
def recordings(an4_test):
    return list(recordings_in(an4_test).values())


@pytest.fixture(scope="module")
def data(an4_test, tmp_path_factory):
    """A data directory of three recordings."""
    folder = tmp_path_factory.mktemp("data")
    for name in ("wav.scp", "text", "utt2spk"):
        write_lines(folder / name, (an4_test / name).read_text().splitlines()[::50])
    return folder


def our_words(model, recordings):
    transcribe = nnetbuild.Transcriber(model)
    return [[word.word for word in transcribe(path)] for path in recordings]


@pytest.mark.parametrize("step", [22, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", VOSK_LAYOUTS)
def test_we_find_vosks_words(published, layout, recordings, step):
    model, chosen = getattr(published, layout), recordings[::step]
    assert share_of_same_words(vosk_words(model, chosen), our_words(model, chosen)) >= 0.98


def test_we_find_the_words_of_kaldis_online_decoder(published, recordings, kaldi, tmp_path):
    local = shutil.copytree(published.kaldi_online, tmp_path / "online")
    write_online_confs(local, local)
    files = local / "conf/online.conf", local / "final.mdl", local / "graph"
    options = "--acoustic-scale=1", "--frame-subsampling-factor=3", "--beam=15"
    theirs = kaldi_online_words(kaldi, *files, recordings[::22], tmp_path, *options)
    assert share_of_same_words(theirs, our_words(published.kaldi_online, recordings[::22])) >= 0.98


def test_a_small_model_of_another_language_in_its_zip(
    published, recordings, kaldi, an4, tmp_path, monkeypatch
):
    """Its words are only in Gr.fst, its phones have no names, and the audio has another rate."""
    root = shutil.copytree(published.v2_lookahead, tmp_path / "vosk-model-small-йд")
    lang = shutil.copytree(an4 / "lang", tmp_path / "lang", copy_function=shutil.copyfile)
    write_lines(
        lang / "words.txt", (lang / "words.txt").read_text().translate(CYRILLIC).splitlines()
    )
    make_lookahead_graph(kaldi, lang, an4 / "chain/tree", root / "am/final.mdl", root / "graph")
    archive = shutil.make_archive(str(root), "zip", tmp_path, root.name)
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))
    samples, rate = soundfile.read(recordings[1])
    soundfile.write(tmp_path / "a.wav", soxr.resample(samples, rate, 44100), 44100)

    [theirs] = vosk_results(root, [tmp_path / "a.wav"])
    ours = nnetbuild.Transcriber(archive)(tmp_path / "a.wav")
    assert [word.word for word in ours] == [word["word"] for word in theirs] != []
    assert not any(word.word.isascii() for word in ours)
    times = [(word["start"], word["end"]) for word in theirs]
    np.testing.assert_allclose([(word.start, word.end) for word in ours], times, atol=0.061)


@pytest.mark.parametrize("layout", ["v1", "v2_lookahead", "v2_pitch", "kaldi_online", "zip"])
def test_every_command_takes_a_directory(published, layout, data, tmp_path, monkeypatch):
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))
    if layout == "zip":
        model = shutil.make_archive(str(tmp_path / "model"), "zip", published.v2_static)
    else:
        model = getattr(published, layout)
    assert "ivector (20)" in run_ok("info", model).out
    run_ok("copy", model, tmp_path / "copy.mdl")
    assert nnetbuild.load(tmp_path / "copy.mdl").transitions
    run_ok("ivectors", f"--extractor={model}", f"--data={data}", f"--dir={tmp_path}/ivectors")
    assert len(list(read_table(f"scp:{tmp_path}/ivectors/ivector_online.scp"))) == 3
    run_ok("decode", f"--model={model}", f"--data={data}", f"--dir={tmp_path}/decode")
    said, found = (list(merged(path / "text").values()) for path in (data, tmp_path / "decode"))
    assert share_of_same_words(said, found) > 0.7


def test_decode_follows_rescore_and_mentions_the_rnnlm(published, data, tmp_path):
    model = shutil.copytree(published.v2_rescore, tmp_path / "model")
    (model / "rnnlm").mkdir()
    decode = "decode", f"--model={model}", f"--data={data}", f"--dir={tmp_path}/decode"
    log = run_ok(*decode).err
    assert f"rescoring with {model}/rescore/G.carpa" in log
    assert f"{model}/rnnlm is not used" in log
    (model / "rescore/G.carpa").unlink()
    assert "G.carpa is missing" in run_ok(*decode).err


def test_a_pitch_model_is_fine_tuned_with_its_features(published, data, an4, tmp_path):
    model = published.v2_pitch  # It has no tree, so that comes from its graph.
    sources = f"--net={model}", f"--data={data}", f"--lang={an4}/lang", "--objective=lfmmi"
    run_ok("train", *sources, f"--dir={tmp_path}/new", "--epochs=1", "--held-out-fraction=0")
    graph = f"--graph={model}/graph"
    run_ok("decode", f"--model={tmp_path}/new", graph, f"--data={data}", f"--dir={tmp_path}/out")
    assert all(read_transcripts(tmp_path / "out/text").values())


def test_a_chain_models_subsampling_is_inferred_or_given(an4, data, tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("final.mdl", "cmvn_opts"):
        shutil.copyfile(an4 / "chain" / name, tmp_path / "model" / name)
    rest = f"--graph={an4}/chain/graph", f"--data={data}", f"--dir={tmp_path}/out", "--ctm"
    rest += (f"--mfcc-config={an4}/conf/mfcc_hires_test.conf",)

    def decode(model, *options):
        log = run_ok("decode", f"--model={model}", *rest, *options).err
        return (tmp_path / "out/ctm").read_text(), "taken to be 3" in log

    right, _ = decode(an4 / "chain")
    assert decode(tmp_path / "model") == (right, True)
    assert decode(tmp_path / "model", "--frame-subsampling-factor=3") == (right, False)
    assert decode(tmp_path / "model", "--frame-subsampling-factor=2")[0] != right
    contradiction = f"--model={an4}/chain", "--frame-subsampling-factor=2"
    assert "is 3, not 2" in refused("decode", *contradiction, *rest)


# Without these Vosk has another model, and we say nothing or warn. Any other file is needed.
OPTIONAL = {"am/global_cmvn.stats", "graph/phones/word_boundary.int", "rescore/G.carpa"}
OPTIONAL |= {"word_boundary.int", "conf/online_cmvn.conf"}  # The extractor has a copy of that one.


def files_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("layout", "folders"),
    [
        ("v2_lookahead", ""),
        ("v2_static", ("am/global", "graph/")),
        ("v2_rescore", "rescore/"),
        ("v2_pitch", "conf/pitch"),
        ("v1", ("final", "mfcc", "HCLG", "word")),
        ("kaldi_online", ("final", "conf/", "ivector_extractor/final")),
    ],
)
def test_a_missing_or_cut_file_is_named(published, layout, folders, recordings, tmp_path):
    model = shutil.copytree(getattr(published, layout), tmp_path / "model")
    unnoticed = []
    for name in (name for name in files_in(model) if name.startswith(folders)):
        path = model / name
        whole = path.read_bytes()
        # A conf that ends with a whole option is another conf, so each is cut within a name.
        cut = whole[: whole.rfind(b"--") + 4 if name.endswith(".conf") else len(whole) // 2]
        for damaged in (None, cut):
            if damaged is None:
                path.unlink()
            else:
                path.write_bytes(damaged)
            if not (
                name in OPTIONAL if damaged is None else b"--" not in whole and ".conf" in name
            ):
                result = run("transcribe", model, recordings[0])
                if result.status != 2 or path.name not in result.err:
                    unnoticed.append((name, "cut" if damaged else "missing", result.err))
        path.write_bytes(whole)
    assert not unnoticed


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("graph/HCLG.fst", "tri/graph/HCLG.fst"),
        ("graph/words.txt", "lang/phones/word_boundary.int"),
        ("graph/phones/word_boundary.int", "lang/words.txt"),
        ("conf/mfcc.conf", "conf/mfcc_test.conf"),
        ("am/final.mdl", "tri/final.mdl"),
        ("am/global_cmvn.stats", "chain/lda.mat"),
        ("ivector/final.mat", "chain/lda.mat"),
    ],
)
def test_another_models_file_is_named(published, an4, name, replacement, recordings, tmp_path):
    model = shutil.copytree(published.v2_static, tmp_path / "model")
    shutil.copyfile(an4 / replacement, model / name)
    assert str(model / name) in refused("transcribe", model, recordings[0])


def test_nothing_in_a_directory_is_run(published, recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(published.kaldi_online, tmp_path / "touch ran |")
    run_ok("transcribe", model.name, recordings[0])
    for conf, option in [("online", "mfcc-config"), ("ivector_extractor", "diag-ubm")]:
        write_online_confs(model, model)
        with (model / f"conf/{conf}.conf").open("a") as file:
            file.write(f"--{option}=touch ran |\n")
        assert f"--{option} is a command" in refused("transcribe", model, recordings[0])
    assert not os.path.exists("ran")


@pytest.mark.parametrize("damage", ["cut", "outside"])
def test_a_damaged_zip_is_named(published, damage, recordings, tmp_path, monkeypatch):
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))
    archive = tmp_path / "model.zip"
    shutil.make_archive(str(tmp_path / "model"), "zip", published.v1)
    if damage == "cut":
        archive.write_bytes(archive.read_bytes()[:100_000])
    else:
        with zipfile.ZipFile(archive, "a") as file:
            file.writestr("../../../note", "")
    assert str(archive) in refused("transcribe", archive, recordings[0])
    assert not list(tmp_path.rglob("note"))

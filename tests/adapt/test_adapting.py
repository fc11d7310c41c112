"""The command `adapt`, on directories that have no tree and no lexicon."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnetbuild.adapt.outcome import Outcome
from nnetbuild.data.corpus import read_corpus
from nnetbuild.io.atomic import write_lines
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import refused, run_ok
from tests.support.published import recordings_in, write_online_confs
from tests.support.real_vosk import vosk_words

QUICK = "--speeds=1", "--epochs=1", "--held-out-fraction=0.2", "--threads=1", "--device=cpu"


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def write_data(folder, utterances, change=lambda samples: samples, texts=None):
    """Write a data directory of some utterances, with their samples changed."""
    folder.mkdir()
    for one in utterances:
        samples, rate = soundfile.read(one.audio.source)
        soundfile.write(folder / f"{one.id}.wav", change(samples), rate)
    texts = texts or [" ".join(one.words) for one in utterances]
    write_lines(folder / "wav.scp", (f"{one.id} {folder / one.id}.wav" for one in utterances))
    write_lines(folder / "utt2spk", (f"{one.id} {one.speaker}" for one in utterances))
    lines = (f"{one.id} {text}" for one, text in zip(utterances, texts, strict=True))
    write_lines(folder / "text", lines)
    return folder


def through_telephone(samples):
    hertz = np.fft.rfftfreq(len(samples), 1 / 16000)
    return np.fft.irfft(np.fft.rfft(samples) * ((hertz >= 300) & (hertz <= 3400)), len(samples))


def wer_in_vosk(model, data):
    recordings = recordings_in(data)
    heard = dict(zip(recordings, vosk_words(model, recordings.values()), strict=True))
    said = {one.id: one.words for one in read_corpus(data).utterances}
    return score(said, heard, ScoreSettings(same_words=("O=OH",))).wer


@pytest.fixture(scope="module")
def utterances(an4_sample):
    return read_corpus(an4_sample).utterances


@pytest.fixture(scope="module")
def few(utterances, tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("few") / "data", utterances[::25])


@pytest.fixture
def chain(an4, tmp_path):
    """Kaldi's chain directory, without its tree."""
    root = tmp_path / "chain"
    (root / "graph").mkdir(parents=True)
    names = "final.mdl cmvn_opts frame_subsampling_factor graph/HCLG.fst graph/words.txt"
    for name in names.split():
        shutil.copyfile(an4 / "chain" / name, root / name)
    shutil.copyfile(an4 / "conf/mfcc_hires.conf", root / "mfcc.conf")
    return root


def test_a_small_vosk_model_learns_a_new_channel(published, utterances, an4_test, tmp_path):
    original = published.v2_lookahead
    files = contents(original)
    train = write_data(tmp_path / "train", utterances[::3], through_telephone)
    test = write_data(tmp_path / "test", read_corpus(an4_test).utterances[::5], through_telephone)
    out = tmp_path / "out"
    result = run_ok("adapt", original, "--dir", out, "--data", train, *QUICK, "--epochs=2")

    outcome = Outcome.read(out / "adaptation.json")
    assert f"before           {outcome.before}\nafter            {outcome.after}" in result.out
    assert outcome.after.errors < outcome.before.errors
    assert outcome.held_out_speakers > 1
    assert contents(original) == files
    adapted = contents(out / "model")
    assert adapted.keys() == files.keys()
    assert [name for name in files if adapted[name] != files[name]] == ["am/final.mdl"]
    assert wer_in_vosk(out / "model", test) < 0.7 * wer_in_vosk(original, test)


def test_a_network_that_training_harms_is_not_handed_back(chain, utterances, tmp_path):
    chosen = utterances[::10]
    data = write_data(tmp_path / "data", chosen)
    out = tmp_path / "out"
    flags = "--data", data, *QUICK, "--learning-rate=1"
    result = run_ok("adapt", chain, "--dir", out, *flags)
    outcome = Outcome.read(out / "adaptation.json")
    assert outcome.fine_tuned.errors >= outcome.before.errors
    assert outcome.after == outcome.before
    assert "the original network is kept" in result.out
    assert contents(out / "model") == contents(chain)

    assert run_ok("adapt", chain, "--dir", out, *flags).out == result.out
    assert "other inputs or options" in refused("adapt", chain, "--dir", out, *flags, "--seed=1")
    assert contents(out / "model") == contents(chain)


def test_mistakes(chain, few, an4, tmp_path):
    out = tmp_path / "out"
    foreign = tmp_path / "foreign.txt"
    foreign.write_text("guten Morgen\n")
    (tmp_path / "empty.txt").write_text("...\n")
    (tmp_path / "one.jsonl").write_text(
        json.dumps({"audio_filepath": str(next(few.glob("*.wav"))), "text": "yes"})
    )
    files = contents(chain)
    cases = {
        "give --data, --text or --lexicon": [],
        "--epochs needs --data": ["--text", foreign, "--epochs=1"],
        "--text-weight needs --text": ["--data", few, "--text-weight=0.1"],
        "only features": ["--data", an4 / "test_hires"],
        "foreign.txt: the model lacks 2 of these 2 words": ["--text", foreign],
        "empty.txt: there are no words": ["--text", tmp_path / "empty.txt"],
        "foreign.txt: 'guten' cannot be given by phones": ["--lexicon", foreign],
        "too little here": ["--data", tmp_path / "one.jsonl"],
        "--graph is not needed": ["--data", few, "--graph", chain / "graph"],
        "would change the original": ["--data", few, "--dir", chain / "adapted"],
    }
    for message, flags in cases.items():
        assert message in refused("adapt", chain, "--dir", out, *flags)
        assert not (out / "model").exists()
    assert contents(chain) == files


def test_text_and_a_new_word_reach_vosk(published, utterances, tmp_path):
    original = published.v2_lookahead
    spoken = [one for one in utterances if "ENTER" in one.words][:3]
    (tmp_path / "lexicon.txt").write_text("ENTRÉE ENTER\n")
    lines = (
        " ".join(one.words).replace("ENTER", "ENTRÉE").capitalize() + "." for one in utterances
    )
    write_lines(tmp_path / "text.txt", lines)
    flags = "--text", tmp_path / "text.txt", "--lexicon", tmp_path / "lexicon.txt"
    # The old model makes ENTER just as likely, so the text must count for more than half.
    result = run_ok("adapt", original, "--dir", tmp_path / "out", *flags, "--text-weight=0.9")
    assert "Nothing was measured" in result.out
    adapted = tmp_path / "out/model"
    assert contents(adapted)["am/final.mdl"] == contents(original)["am/final.mdl"]
    heard = vosk_words(adapted, [one.audio.source for one in spoken])
    assert ["ENTRÉE" in words for words in heard] == [True] * 3


def test_held_out_transcripts_are_not_in_the_scored_language_model(chain, few, tmp_path):
    texts = (few / "text").read_text() + "extra FINE\n"
    (tmp_path / "text").write_text(texts)
    flags = "--text", tmp_path / "text", "--g2p"
    result = run_ok("adapt", chain, "--dir", tmp_path / "both", "--data", few, *flags, *QUICK)
    assert "repeat held-out transcripts" in result.out
    assert "new graph alone" in result.out
    assert (tmp_path / "both/guessed_words.txt").read_text().startswith("FINE ")
    run_ok("adapt", chain, "--dir", tmp_path / "text alone", *flags)
    assert contents(tmp_path / "both/model/graph") == contents(tmp_path / "text alone/model/graph")


def test_a_long_recording_is_cut_by_its_transcript(chain, utterances, tmp_path):
    chosen = utterances[:20]
    samples = np.concatenate([soundfile.read(one.audio.source)[0] for one in chosen])
    soundfile.write(tmp_path / "long.wav", samples, 16000)
    text = " ".join(word for one in chosen for word in one.words)
    data = tmp_path / "long.jsonl"
    data.write_text(json.dumps({"audio_filepath": "long.wav", "text": text}))
    run_ok("adapt", chain, "--dir", tmp_path / "out", "--data", data, *QUICK)
    before = Outcome.read(tmp_path / "out/adaptation.json").before
    assert 0 < before.words < len(text.split()) / 2
    assert before.wer < 25


@pytest.mark.slow
def test_a_cross_entropy_model_with_triphones(an4, utterances, tmp_path):
    root = tmp_path / "tdnn"
    root.mkdir()
    for name in ("final.mdl", "cmvn_opts"):
        shutil.copyfile(an4 / "tdnn" / name, root / name)
    shutil.copyfile(an4 / "conf/mfcc_hires.conf", root / "mfcc.conf")
    data = write_data(tmp_path / "data", utterances[::3], through_telephone)
    flags = "--data", data, "--graph", an4 / "tri/graph", *QUICK
    run_ok("adapt", root, "--dir", tmp_path / "out", *flags)
    outcome = Outcome.read(tmp_path / "out/adaptation.json")
    assert outcome.after.errors < 0.8 * outcome.before.errors
    assert run_ok("transcribe", tmp_path / "out", next(data.glob("*.wav"))).out


def test_kaldis_options_name_the_copys_own_files(published, tmp_path):
    original = shutil.copytree(published.kaldi_online, tmp_path / "online")
    write_online_confs(original, original)
    (tmp_path / "lexicon.txt").write_text("TOOT T UW T\n")
    run_ok("adapt", original, "--dir", tmp_path / "out", "--lexicon", tmp_path / "lexicon.txt")
    for name in ("online.conf", "ivector_extractor.conf"):
        paths = re.findall("=(/.*)", (tmp_path / "out/model/conf" / name).read_text())
        assert paths
        assert all(Path(path).is_file() and "/out/model/" in path for path in paths)

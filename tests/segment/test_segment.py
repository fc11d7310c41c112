"""`nnetbuild segment` with Kaldi's models of AN4, on one speaker's utterances joined together."""

import shutil
from itertools import accumulate, pairwise

import numpy as np
import pytest
import soundfile

from nnetbuild.data.corpus import read_corpus, read_transcripts
from tests.support.commands import refused, run_ok

RATE = 16000


@pytest.fixture(scope="module")
def talk(shared, an4, tmp_path_factory):
    """A recording, with the start, the end and the words of each sentence."""
    said = {k: w for k, w in read_transcripts(an4 / "test_mfcc/text").items() if "mdms2" in k}
    folder = shared / "data/an4/wav/an4test_clstk/mdms2"
    parts = [soundfile.read(folder / f"{key.split('-')[1]}-mdms2-b.wav")[0] for key in said]
    path = tmp_path_factory.mktemp("talk") / "a talk.flac"
    soundfile.write(path, np.concatenate(parts), RATE)
    spans = pairwise(accumulate((len(part) / RATE for part in parts), initial=0))
    return path, [(*span, words) for span, words in zip(spans, said.values(), strict=True)]


@pytest.fixture(scope="module")
def model(an4, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for name in ("final.mdl", "tree", "cmvn_opts", "frame_subsampling_factor"):
        shutil.copyfile(an4 / "chain" / name, folder / name)
    shutil.copyfile(an4 / "lang/phones.txt", folder / "phones.txt")
    shutil.copyfile(an4 / "conf/mfcc_hires.conf", folder / "mfcc.conf")
    (folder / "graph").symlink_to(an4 / "chain/graph")
    return folder


def arguments_for(folder, audio, words):
    (folder / "wav.scp").write_text(f"talk {audio}\n")
    (folder / "text").write_text(" ".join(["talk", *words]) + "\n")
    return "--data", folder, "--dir", folder / "out"


def all_words(sentences):
    return [word for _, _, words in sentences for word in words]


@pytest.mark.parametrize("kind", ["chain", "gmm"])
def test_only_what_matches_is_kept(kind, model, talk, an4, tmp_path):
    audio, sentences = talk
    texts = [words for _, _, words in sentences]
    texts[4] = ()
    texts[9] = ("YES", "JULY", "STOP", "NOVEMBER", "HELP")
    texts[2] += ("REPEAT", "AUGUST", "FOURTH", "START")  # Never said.
    arguments = arguments_for(tmp_path, audio, [word for words in texts for word in words])
    gmm = an4 / "tri", f"--lang={an4}/lang", f"--mfcc-config={an4}/conf/mfcc.conf"
    run_ok("segment", *(gmm if kind == "gmm" else [model]), *arguments, "--max-seconds=8")

    pieces = read_corpus(tmp_path / "out").utterances
    right = [each for number, each in enumerate(sentences) if number not in (4, 9)]
    kept = [word for piece in pieces for word in piece.words]
    assert len(kept) >= 0.9 * len(all_words(right))
    for piece in pieces:
        start, end = piece.audio.start, piece.audio.end
        assert piece.audio.source == audio
        assert end - start <= 8
        touched = [each for each in sentences if each[0] + 0.3 < end and start < each[1] - 0.3]
        assert all(each in right for each in touched)
        assert " ".join(piece.words) in " ".join(all_words(touched))
    assert "JULY STOP NOVEMBER" in (tmp_path / "out/left_out.tsv").read_text()


def test_text_stays_as_written_and_times_count_from_the_recording(model, talk, tmp_path):
    audio, sentences = talk
    written = "D a v i d: [noise] two 40 - w i l l o w, b e n d."
    arguments = arguments_for(tmp_path, audio, [])
    start, end = sentences[6][0], sentences[8][1]
    (tmp_path / "segments").write_text(f"part talk {start} {end} 0\n")
    (tmp_path / "text").write_text(f"part {written}\n")
    run_ok("segment", model, *arguments)
    (piece,) = read_corpus(tmp_path / "out").utterances
    assert " ".join(piece.words) == written
    assert (piece.audio.start, piece.audio.end) == pytest.approx((start, end), abs=0.1)
    assert (piece.audio.channel, piece.speaker) == (0, "part")
    assert (tmp_path / "out/wav.scp").read_text() == f"talk {audio}\n"


def test_mistakes(model, talk, an4, tmp_path):
    audio, _ = talk
    arguments = arguments_for(tmp_path, audio, ["YES", "JULY", "STOP", "NOVEMBER", "HELP"] * 9)
    assert "no part of any transcript matches" in refused("segment", model, *arguments)
    assert not (tmp_path / "out/segments").exists()
    assert "a data directory" in refused("segment", model, "--data", tmp_path, "--dir", tmp_path)
    assert "only features" in refused("segment", model, *arguments, "--data", an4 / "test_hires")
    (tmp_path / "text").unlink()
    assert "no transcripts" in refused("segment", model, *arguments)

"""Forced alignment with Kaldi's models of AN4, of transcripts that are right and that are not."""

import shutil
from itertools import accumulate

import numpy as np
import pytest

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.io.tables import write_archive
from nnetbuild.recognize.alignment_scores import read_scores
from nnetbuild.report.sections import transcripts_section
from tests.support.commands import refused, run_ok

FEATURES = {"tri": "test_mfcc", "chain": "test_hires"}


def one_speaker(an4, model):
    """Return the words and the features of each of a speaker's utterances."""
    stored = StoredFeatures()
    utterances = read_corpus(an4 / FEATURES[model]).utterances
    return [(each.words, stored.read(each)) for each in utterances if each.speaker == "mdms2"]


def write_data(folder, utterances):
    folder.mkdir()
    with write_archive(folder / "feats.ark", folder / "feats.scp") as add:
        for key, (_, features) in utterances.items():
            add(key, features)
    lines = (" ".join([key, *words]) + "\n" for key, (words, _) in utterances.items())
    (folder / "text").write_text("".join(lines))
    (folder / "utt2spk").write_text("".join(f"{key} speaker\n" for key in utterances))
    return folder


def align_command(model, lang, data):
    out = data.with_name("out")
    return ["align", f"--model={model}", f"--lang={lang}", f"--data={data}", f"--dir={out}"]


def ctm_rows(path):
    rows = map(str.split, path.read_text().splitlines())
    return [(name, channel, float(start), float(span)) for name, channel, start, span, *_ in rows]


@pytest.mark.parametrize("model", FEATURES)
@pytest.mark.parametrize("missing", [{0}, {1}, {4, 5, 6}, {12}])
def test_words_stay_in_place_around_untranscribed_speech(model, missing, an4, tmp_path):
    sentences = one_speaker(an4, model)
    ends = list(accumulate(len(features) / 100 for _, features in sentences))
    said = [(n, word) for n, (words, _) in enumerate(sentences) for word in words]
    numbers, words = zip(*(pair for pair in said if pair[0] not in missing), strict=True)
    features = np.concatenate([features for _, features in sentences])
    data = write_data(tmp_path / "data", {"talk": (words, features)})

    result = run_ok(*align_command(an4 / model, an4 / "lang", data), "--ctm")
    middles = [start + span / 2 for _, _, start, span in ctm_rows(tmp_path / "out/words.ctm")]
    assert tuple(np.searchsorted(ends, middles)) == numbers
    assert "1 of 1 transcripts look wrong" in result.err
    (score,) = read_scores(tmp_path / "out")
    starts = [0, *ends]
    assert starts[min(missing)] - 1.5 < score.worst_start < ends[max(missing)]


@pytest.mark.parametrize("model", FEATURES)
def test_wrong_transcripts_are_ranked_first_and_reported(model, an4, tmp_path):
    sentences = one_speaker(an4, model)
    utterances = {f"u{n:02}": sentence for n, sentence in enumerate(sentences)}
    utterances["u02"] = (sentences[6][0], sentences[2][1])
    utterances["u11"] = (sentences[11][0][:4], sentences[11][1])
    utterances["u12"] = ((), sentences[12][1])
    utterances["u00"] = (("<x>", *sentences[0][0][1:]), sentences[0][1])  # An unknown word.
    data = write_data(tmp_path / "data", utterances)
    result = run_ok(*align_command(an4 / model, an4 / "lang", data))
    assert "3 of 13 transcripts look wrong" in result.err
    scores = list(read_scores(tmp_path / "out"))
    assert {row.utterance for row in scores[:3]} == {"u02", "u11", "u12"}
    assert all(0.7 < row.score <= 1 for row in scores[3:])
    page = "".join(transcripts_section(tmp_path / "out"))
    assert "3 of 13" in page
    assert page.index("<td>u02") < page.index(f"<td>{scores[3].utterance}")


def test_the_report_shows_a_transcript_as_text(tmp_path):
    (tmp_path / "scores.tsv").write_text("heading\n<i>\t0.1\t0.1\t0\t<script> x\n")
    page = "".join(transcripts_section(tmp_path))
    assert "<td>&lt;i&gt;</td>" in page
    assert "<td>&lt;script&gt; x</td>" in page


def test_a_retry_beam_is_the_last(an4, tmp_path):
    sentences = one_speaker(an4, "tri")
    data = write_data(tmp_path / "data", {"u": (sentences[11][0] * 2, sentences[11][1])})
    command = align_command(an4 / "tri", an4 / "lang", data)
    assert "with a beam of 2" in refused(*command, "--beam=1", "--retry-beam=2")
    assert "must be wider" in refused(*command, "--retry-beam=5")
    assert "aligned 1 of 1" in run_ok(*command, "--beam=1").err


def test_phones_without_position_marks_give_the_same_times(an4, tmp_path):
    sentences = one_speaker(an4, "chain")
    data = write_data(tmp_path / "data", {f"u{n:02}": each for n, each in enumerate(sentences)})
    run_ok(*align_command(an4 / "chain", an4 / "lang", data), "--ctm")
    marked = (tmp_path / "out/words.ctm").read_text()
    lang = shutil.copytree(an4 / "lang", tmp_path / "lang", copy_function=shutil.copyfile)
    (lang / "phones.txt").write_text((lang / "phones.txt").read_text().replace("_", "-"))
    run_ok(*align_command(an4 / "chain", lang, data), "--ctm")
    assert (tmp_path / "out/words.ctm").read_text() == marked


@pytest.mark.parametrize(("name", "ctm"), [("align", "words.ctm"), ("decode", "ctm")])
def test_a_ctm_by_recording(name, ctm, an4, tmp_path):
    first, second, *_ = one_speaker(an4, "chain")
    data = write_data(tmp_path / "data", {"a": first, "b": second})
    (data / "segments").write_text("a call-b 100 110\nb call-b 20 30\n")
    (data / "reco2file_and_channel").write_text("call-b call B\n")
    words = f"--lang={an4}/lang" if name == "align" else f"--graph={an4}/chain/graph"
    command = name, f"--model={an4}/chain", words, f"--data={data}", f"--dir={tmp_path}/out"
    run_ok(*command, "--ctm")
    offsets = {"a": 100, "b": 20}
    starts = sorted(offsets[key] + start for key, _, start, _ in ctm_rows(tmp_path / "out" / ctm))
    run_ok(*command, "--ctm", "--use-segments")
    by_recording = ctm_rows(tmp_path / "out" / ctm)
    assert {row[:2] for row in by_recording} == {("call", "B")}
    assert [row[2] for row in by_recording] == pytest.approx(starts)
    assert "only with ctm" in refused(*command, "--use-segments")

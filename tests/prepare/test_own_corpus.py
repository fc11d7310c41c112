"""Checking a corpus, estimating its language model, and using the finished recogniser."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO, ROOT

pytestmark = pytest.mark.xdist_group("demo")
CORPUS = DEMO / "corpus"


@given(
    st.lists(st.lists(st.sampled_from("abc"), max_size=5), min_size=1, max_size=8),
    st.integers(1, 4),
)
def test_the_language_model_sums_to_one_after_any_history(sentences, order):
    rows = [line.split("\t") for line in arpa_lines(sentences, order, "abcd") if "\t" in line]
    table = {tuple(row[1].split()): [10 ** float(n) for n in (row[0], *row[2:], 0)] for row in rows}

    def probability(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], [1, 1])[1] * probability(ngram[1:])

    for history in [(), ("d", "a"), *table]:
        total = sum(probability((*history, word)) for word in [*"abcd", "</s>"])
        assert total == pytest.approx(1, abs=1e-4)


def prepare(train, work, lexicon=CORPUS / "lexicon.txt"):
    return (
        "prepare",
        f"--train={train}",
        f"--test={CORPUS}/test",
        f"--lexicon={lexicon}",
        f"--dir={work}",
    )


def test_all_problems_are_reported_together(tmp_path):
    data = shutil.copytree(CORPUS / "test", tmp_path / "data")
    (data / "synth_zac.opus").unlink()
    first, second, *rest = (data / "text").read_text().splitlines()
    (data / "text").write_text("\n".join([f"{first} ZEBRA", second.split()[0], *rest, rest[0]]))
    message = refused(*prepare(data, tmp_path / "work"))
    for part in (
        "text:97:",
        "repeated from line 3",
        "synth_zac.opus",
        "'ZEBRA'",
        "an empty transcript",
    ):
        assert part in message
    assert len((tmp_path / "work/prepared/problems.txt").read_text().splitlines()) == 15
    assert not (tmp_path / "work/prepared/recipe.yaml").exists()


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (str.lower, {"letter case"}),
        ("{}.".format, {"punctuation"}),
        (lambda line: f"{line.lower()}?", {"letter case", "punctuation"}),
    ],
)
def test_the_cause_of_many_unknown_words_is_named(change, causes, tmp_path):
    data = shutil.copytree(CORPUS / "test", tmp_path / "data")
    (data / "text").write_text(
        "".join(f"{change(line)}\n" for line in (data / "text").read_text().splitlines())
    )
    message = refused(*prepare(data, tmp_path / "work")).splitlines()[-1]
    assert set(re.findall("letter case|punctuation", message)) == causes


@pytest.fixture(scope="module")
def speech():
    """One speaker's utterances, each with its words, samples and rate."""
    reader, corpus = AudioReader(), read_corpus(CORPUS / "test")
    return [
        (u.words, *reader.read(u.audio)) for u in corpus.utterances if u.speaker == "synth_john"
    ]


def test_telephone_speech_gets_telephone_features(speech, tmp_path):
    with (tmp_path / "a $b.jsonl").open("w") as manifest:
        for number, (words, samples, rate) in enumerate(speech):
            soundfile.write(
                tmp_path / f"{number}.wav", soxr.resample(samples / 2**15, rate, 8000), 8000
            )
            print(
                json.dumps({"audio_filepath": f"{number}.wav", "text": " ".join(words)}),
                file=manifest,
            )
    run_ok(*prepare(manifest.name, tmp_path))
    recipe = read_recipe(tmp_path / "prepared/recipe.yaml", tmp_path)
    assert recipe.features.sample_frequency == 8000
    assert recipe.data.train == tmp_path / "a $b.jsonl"


@pytest.fixture(scope="module")
def transcriber(demo_work):
    return nnetbuild.Transcriber(demo_work, device="cpu")


def test_a_long_recording_gets_its_words_at_their_times(transcriber, speech):
    rate, parts = speech[0][2], speech * 2
    words = transcriber(np.concatenate([samples for _, samples, _ in parts]) / 2**15, rate)
    ends = np.cumsum([len(samples) / rate for _, samples, _ in parts])
    assert ends[-1] > 40
    heard = {
        n: [w.word for w in words if np.searchsorted(ends, (w.start + w.end) / 2) == n]
        for n in range(len(parts))
    }
    assert score({n: own[0] for n, own in enumerate(parts)}, heard, ScoreSettings()).wer < 15
    assert all(0.03 < word.end - word.start < 1.5 and 0 < word.confidence <= 1 for word in words)
    assert transcriber(np.zeros(10, np.int16), 8000) == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("a b.wav", {"subtype": kind}) for kind in ("PCM_24", "FLOAT", "ULAW")),
        *((f"é.{suffix}", {}) for suffix in ("flac", "ogg", "mp3")),
        ("a.sph", {"format": "NIST"}),
    ],
)
def test_any_kind_of_audio_gives_the_same_words(name, options, transcriber, speech, tmp_path):
    samples, rate = np.concatenate([own[1] for own in speech[:3]]) / 2**16, speech[0][2]
    stereo = soxr.resample(np.column_stack([samples, samples]), rate, 22050)
    soundfile.write(tmp_path / name, stereo, 22050, **options)
    expected, found = transcriber(samples, rate), transcriber(tmp_path / name)
    assert [word.word for word in found] == [word.word for word in expected]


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


def test_the_report_is_self_contained_and_keeps_transcripts_as_text(demo_work, tmp_path):
    work = shutil.copytree(demo_work, tmp_path / "work", symlinks=True)
    (tmp_path / "said").write_text("<i>u <script>x</script> B\n")
    (tmp_path / "heard").write_text("<i>u <img> B\n")
    (tmp_path / "speakers").write_text("<i>u <a>\n")
    details = f"--details={work}/decode/details.json", f"--utt2spk={tmp_path}/speakers"
    run_ok("score", tmp_path / "said", tmp_path / "heard", *details)
    run_ok("report", work)
    page, tags, parser = (work / "report.html").read_text(), set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(page)
    assert {"svg", "meter", "table", "del"} <= tags
    assert not {"script", "img", "i", "a", "src", "href"} & tags
    assert "&lt;script&gt;" in page
    assert "filters=" in page
    assert "there is no model here" in refused("report", tmp_path)


def test_a_drawing_has_every_link():
    dot = run_ok("info", ROOT / "conf/an4/deepspeech2.xconfig", "--set=num_targets=9", "--dot").out
    assert '"backward1.m_trunc" -> "backward1.W_all" [label="3"];' in dot


def test_pipes_can_be_forbidden(tmp_path):
    (tmp_path / "wav.scp").write_text(
        f"a touch {tmp_path}/ran; cat {CORPUS}/test/synth_john.opus |\n"
    )
    command = "features", "--data", tmp_path, "--dir", tmp_path / "out"
    assert "wav.scp:1: the entry" in refused(*command, "--no-pipes")
    assert not (tmp_path / "ran").exists()
    run_ok(*command)
    assert (tmp_path / "ran").exists()

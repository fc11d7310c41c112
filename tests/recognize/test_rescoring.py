"""`decode --lattices` and `decode --rescore` on AN4, against Kaldi's lattice tools."""

import json
import shutil

import pytest
import torch

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.io.text import read_symbols
from nnetbuild.parallel.team import ALONE
from nnetbuild.recognize.decoding import DecodeJob, decode
from nnetbuild.recognize.rescoring import Rescoring
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import OutputSettings, ScoreSettings
from tests.support.commands import refused, run_ok
from tests.support.files import json_lines
from tests.support.kaldi import write_carpa

pytestmark = pytest.mark.xdist_group("rescoring")

NUM_UTTERANCES = 24


def lattices_in(folder):
    return f"ark:gunzip -c {folder}/lat.1.gz |"


def rescored_by_kaldi(kaldi, folder, lang, carpa):
    """Do as Kaldi's lmrescore_const_arpa.sh does, and return the table."""
    grammar = f"fstproject --project_type=output {lang}/G.fst |"
    kaldi("lattice-lmrescore", "--lm-scale=-1", lattices_in(folder), grammar, f"ark:{folder}/bare")
    kaldi("lattice-lmrescore-const-arpa", f"ark:{folder}/bare", carpa, f"ark:{folder}/rescored")
    return f"ark:{folder}/rescored"


def best_paths(kaldi, table, lang, folder, number):
    """Return the cost of each of the best paths, by its utterance and its text, best first."""
    kaldi("lattice-to-nbest", f"--n={number}", table, f"ark:{folder}/nbest")
    outputs = [f"ark,t:{name}" for name in ("/dev/null", "words", "graph", "acoustic")]
    kaldi("nbest-to-linear", "ark:nbest", *outputs, cwd=folder)
    names = {str(number): word for word, number in read_symbols(lang / "words.txt").items()}
    graph = read_transcripts(folder / "graph")
    acoustic = read_transcripts(folder / "acoustic")
    costs = {}
    for key, words in read_transcripts(folder / "words").items():
        text = " ".join(names[word] for word in words)
        costs[key.rpartition("-")[0], text] = float(graph[key][0]) + float(acoustic[key][0])
    return costs


def assert_kaldi_agrees(kaldi, an4, first_pass, rescored, lang, carpa):
    table = rescored_by_kaldi(kaldi, first_pass, lang, carpa)
    expected = best_paths(kaldi, table, lang, first_pass, 30)
    listed = {(row["id"], row["text"]): row["cost"] for row in json_lines(rescored / "nbest.jsonl")}
    written = best_paths(kaldi, lattices_in(rescored), lang, first_pass, 5)
    assert len(listed) > 50
    for costs in (listed, written):
        assert costs == pytest.approx({path: expected[path] for path in costs}, abs=5e-3)

    text = {key: words.split() for key, words in best_paths(kaldi, table, lang, first_pass, 1)}
    truth = read_transcripts(an4 / "test_hires/text")
    kaldis_score = score({key: truth[key] for key in text}, text, ScoreSettings())
    results = json.loads((rescored / "results.json").read_text())
    assert results["wer"] == pytest.approx(kaldis_score.wer, abs=0.1)
    assert (
        results["first_pass"]["wer"] == json.loads((first_pass / "results.json").read_text())["wer"]
    )
    return results


def decode_some(an4, directory, **fields):
    job = DecodeJob(
        model=an4 / "chain/final.mdl",
        graph=an4 / "chain/graph",
        data=an4 / "test_hires",
        directory=directory,
        device=torch.device("cpu"),
        only=list(read_transcripts(an4 / "test_hires/text"))[:NUM_UTTERANCES],
        outputs=OutputSettings(lattices=True, nbest=5, ctm=True, sweep=True),
        **fields,
    )
    decode(job, ALONE)


@pytest.fixture(scope="module")
def trigram(an4, tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "trigram.arpa"
    run_ok("lm", an4 / "train/text", path)
    return path


@pytest.fixture(scope="module")
def decoded(an4, trigram, tmp_path_factory):
    """AN4's graph gives all words the same cost, so a trigram matters."""
    folder = tmp_path_factory.mktemp("rescoring")
    rescoring = Rescoring(trigram, old_lm=an4 / "lang")
    decode_some(an4, folder / "first")
    decode_some(an4, folder / "rescored", rescoring=rescoring)
    return folder


def test_kaldi_rescores_our_lattices_to_our_costs(decoded, trigram, an4, kaldi, tmp_path):
    write_carpa(kaldi, trigram, an4 / "lang", tmp_path / "G.carpa")
    first_pass = shutil.copytree(decoded / "first", tmp_path / "first")
    results = assert_kaldi_agrees(
        kaldi, an4, first_pass, decoded / "rescored", an4 / "lang", tmp_path / "G.carpa"
    )
    assert results["wer"] < results["first_pass"]["wer"]


def test_the_first_pass_is_what_decoding_without_rescoring_gives(decoded):
    plain = json.loads((decoded / "first/results.json").read_text())
    rescored = json.loads((decoded / "rescored/results.json").read_text())
    assert rescored["first_pass"].items() <= plain.items()
    assert "rescore" not in plain


def test_every_output_is_the_rescored_one(decoded):
    folder = decoded / "rescored"
    text = {key: list(words) for key, words in read_transcripts(folder / "text").items()}
    assert (folder / "text").read_text() != (decoded / "first/text").read_text()
    lists = json_lines(folder / "nbest.jsonl")
    assert {row["id"]: row["text"].split() for row in lists if row["rank"] == 1} == text
    timed = {key: [] for key in text}
    confidences = []
    for key, *_, word, confidence in map(str.split, (folder / "ctm").read_text().splitlines()):
        timed[key].append(word)
        confidences.append(float(confidence))
    assert timed == text
    assert 0.9 < sum(confidences) / len(confidences) < 1
    wer = json.loads((folder / "results.json").read_text())["wer"]
    assert f"1\t0\t{wer:.2f}" in (folder / "sweep.tsv").read_text().splitlines()


@pytest.mark.parametrize("name", ["first", "rescored"])
def test_kaldi_aligns_the_words_and_times_them(name, decoded, an4, kaldi, tmp_path):
    boundaries = an4 / "lang/phones/word_boundary.int"
    aligned = f"ark:{tmp_path}/aligned"
    options = "--test=true", "--output-error-lats=false"
    model = an4 / "chain/final.mdl"
    kaldi("lattice-align-words", *options, boundaries, model, lattices_in(decoded / name), aligned)
    ctm = kaldi("lattice-to-ctm-conf", "--decode-mbr=false", aligned, "-")
    text = read_transcripts(decoded / name / "text")
    assert [line.split()[0] for line in ctm.splitlines()] == [
        key for key, words in text.items() for _ in words
    ]


@pytest.mark.slow
def test_a_bigram_graph_is_rescored_as_kaldi_does(shared, an4, trigram, kaldi, tmp_path):
    """Here the old model has back-off arcs, and is found in ../lang."""
    lang = tmp_path / "lang"
    run_ok("lm", an4 / "train/text", tmp_path / "bigram.arpa", "--order=2")
    shutil.copytree(an4 / "lang", lang, copy_function=shutil.copyfile)
    symbols = "--disambig-symbol=#0", f"--read-symbol-table={lang}/words.txt"
    kaldi("arpa2fst", *symbols, tmp_path / "bigram.arpa", lang / "G.fst")
    write_carpa(kaldi, trigram, lang, lang / "G.carpa")
    model = f"--model={an4}/chain/final.mdl"
    run_ok("graph", model, f"--lang={lang}", f"--dir={tmp_path}/graph")

    command = "decode", model, f"--graph={tmp_path}/graph", f"--data={an4}/test_hires"
    options = "--lattices", "--nbest=5", "--threads=1"
    run_ok(*command, *options, f"--dir={tmp_path}/first")
    rescoring = f"--rescore={lang}/G.carpa", "--workers=2"
    run_ok(*command, *options, *rescoring, f"--dir={tmp_path}/rescored")
    results = assert_kaldi_agrees(
        kaldi, an4, tmp_path / "first", tmp_path / "rescored", lang, lang / "G.carpa"
    )
    assert results["wer"] != results["first_pass"]["wer"]


def test_an_utterance_with_no_sentence_left_keeps_its_first_pass(decoded, an4, tmp_path, caplog):
    (tmp_path / "text").write_text("key APOSTROPHE\n")
    run_ok("lm", tmp_path / "text", tmp_path / "lm.arpa")
    decode_some(an4, tmp_path / "out", rescoring=Rescoring(tmp_path / "lm.arpa", an4 / "lang"))
    assert (tmp_path / "out/text").read_text() == (decoded / "first/text").read_text()
    assert f"{NUM_UTTERANCES} utterances have no sentence" in caplog.text


def test_mistakes_are_explained(an4, trigram, tmp_path):
    paths = f"--model={an4}/chain/final.mdl", f"--graph={an4}/chain/graph", f"--dir={tmp_path}/out"
    command = "decode", *paths, f"--data={an4}/test_hires", "--threads=1"
    old_lm = f"--old-lm={an4}/lang"
    assert "only with --rescore" in refused(*command, old_lm)
    assert "chain/graph: rescoring needs the G.fst" in refused(*command, f"--rescore={trigram}")
    assert "absent: cannot be read" in refused(*command, old_lm, f"--rescore={tmp_path}/absent")
    assert "not a folder" in refused(*command, old_lm, f"--rescore={tmp_path}")
    (tmp_path / "lower.arpa").write_text(trigram.read_text().lower())
    assert "letter case" in refused(*command, old_lm, f"--rescore={tmp_path}/lower.arpa")

    command += f"--rescore={trigram}", f"--old-lm={tmp_path}"
    write_fst(tmp_path / "G.fst", Fst.from_arcs([(0, 0, 2, 2, 1.0)], {0: 0.0}))
    assert "G.fst: this grammar does not allow" in refused(*command)
    (tmp_path / "words.txt").write_text("<eps> 0\n<UNK> 1\nAND 2\n")
    assert "words.txt: 'A' is not word 2" in refused(*command)
    assert not list((tmp_path / "out").glob("*"))

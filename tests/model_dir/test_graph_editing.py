"""Text and new words in a model directory's graph, judged by real Vosk."""

import shutil

import numpy as np
import pytest

from nnetbuild import Transcriber
from nnetbuild.graph.algorithms.lookahead import with_lookahead
from nnetbuild.graph.rebuilding import GraphBuilder, self_loop_scale_of
from nnetbuild.io.fst import read_fst
from nnetbuild.io.lookahead_fst import read_lookahead_fst, write_lookahead_fst
from nnetbuild.io.tables import read_table
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_editing import rewrite_graph
from nnetbuild.model_dir.graph_recovery import recover
from nnetbuild.search.composed_graph import ComposedGraph
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings
from nnetbuild.text.lexicon import Pronunciation
from tests.support.published import recordings_in
from tests.support.real_vosk import vosk_words

NEW_WORD = "ZWÖLFTON"


def recovered_from(root):
    model = ModelDirectory.find(root)
    return model, recover(model, GraphDirectory(model.files.graph), model.read_transitions())


@pytest.fixture(params=["ngram", "const", "static", "rescore"])
def directory(request, published, lookahead_graphs, tmp_path):
    kinds = {"static": "v2_static", "rescore": "v2_rescore"}
    root = shutil.copytree(
        getattr(published, kinds.get(request.param, "v2_lookahead")), tmp_path / "m"
    )
    if request.param not in kinds:
        shutil.rmtree(root / "graph")
        shutil.copytree(lookahead_graphs(request.param), root / "graph")
    return root


@pytest.mark.slow
def test_vosk_recognises_a_new_word_and_follows_the_text(directory, an4_test):
    paths = recordings_in(an4_test)
    recordings = [paths["miry-cen8-b"], paths["mjwl-cen7-b"]]  # A date, and digits.
    names = {path.name for path in (directory / "graph").iterdir()}
    before = vosk_words(directory, recordings)

    def rewritten(**change):
        rewrite_graph(
            *recovered_from(directory),
            **{"sentences": [], "lexicon": [], "text_weight": 0.5, **change},
        )
        heard = vosk_words(directory, recordings)
        ours = Transcriber(directory)
        assert [[word.word for word in ours(path)] for path in recordings] == heard
        return heard

    # O and OH sound the same, so only the text can choose.
    other = {"O": "OH", "OH": "O"}
    swapped = [other.get(word, word) for word in before[1]]
    assert swapped != before[1]
    assert rewritten(sentences=[swapped, ["NO", "SUCH-WORD"]] * 3) == [before[0], swapped]

    month, *rest = before[0]
    date = [NEW_WORD, *rest]
    heard = rewritten(sentences=[date, swapped] * 3, lexicon=[Pronunciation(NEW_WORD, (month,))])
    assert heard == [date, swapped]
    assert {path.name for path in (directory / "graph").iterdir()} - {"G.fst"} == names

    # A new word needs no text, and at full weight the text rules out the old ones.
    lexicon = [Pronunciation("JÄNNER", (month,))]
    heard = rewritten(sentences=[rest, swapped], text_weight=1, lexicon=lexicon)
    assert heard == [["JÄNNER", *rest], swapped]


def test_look_ahead_sets_are_openfsts(lookahead_graphs, tmp_path):
    theirs = read_lookahead_fst(lookahead_graphs("ngram") / "HCLr.fst")
    write_lookahead_fst(tmp_path / "ours.fst", with_lookahead(theirs.fst, theirs.final_label))
    ours = read_lookahead_fst(tmp_path / "ours.fst")
    assert np.array_equal(ours.first_interval, theirs.first_interval)
    assert np.array_equal(ours.intervals, theirs.intervals)
    assert np.array_equal(ours.fst.arcs, theirs.fst.arcs)


def test_graphs_built_from_recovered_words_cost_what_kaldis_does(an4):
    model, recovered = recovered_from(an4 / "chain")
    transitions = recovered.hmms.transitions
    kaldis, words = GraphDirectory(model.files.graph).read()
    ways = recovered.pronunciations
    sounds = {number: ways[word] for number, word in words.items() if word in ways}
    builder = GraphBuilder(
        recovered.hmms, recovered.silence, self_loop_scale_of(kaldis, transitions)
    )
    grammar = read_fst(an4 / "lang/G.fst")
    grammar.arcs["input"] = grammar.arcs["output"]
    on_demand = ComposedGraph.of(builder.hcl(sounds, max(words) + 1), grammar, transitions.num_ids)
    settings = SearchSettings(acoustic_scale=1.0, beam=10.0)
    graphs = kaldis, builder.hclg(sounds, grammar), on_demand
    for _, scores in read_table(f"ark:{an4}/chain/output_first2.ark"):
        expected, *others = (
            Decoder(graph, transitions, settings).decode(scores) for graph in graphs
        )
        for path in others:
            assert path.cost == pytest.approx(expected.cost, abs=0.05)
            assert path.alignment.tolist() == expected.alignment.tolist()

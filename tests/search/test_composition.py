"""Graphs that are composed on demand, against OpenFst's composition of the same files."""

import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild import Transcriber
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import read_fst, write_fst
from nnetbuild.io.tables import read_table
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.search import decoder, trellis
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings
from tests.support.lookahead import GRAMMAR_FORMS, compose_with_openfst
from tests.support.published import recordings_in
from tests.support.real_vosk import vosk_words

NARROW = SearchSettings(acoustic_scale=1.0, beam=6.0, min_active=0, lattice_beam=4.0)


@pytest.fixture(scope="module")
def transitions(an4):
    return TransitionModel.load(an4 / "chain/final.mdl")


@pytest.fixture(scope="module")
def scores(an4):
    """Two utterances' scores, and noisier ones, for which the beam matters."""
    clean = [matrix for _, matrix in read_table(f"ark:{an4}/chain/output_first2.ark")]
    random = np.random.default_rng(0)
    return clean + [matrix + random.normal(0, 3, matrix.shape) for matrix in clean * 3]


def decoder_of(folder, transitions, settings=NARROW):
    graph, _ = GraphDirectory(folder).search_graph(transitions)
    return Decoder(graph, transitions, settings)


@pytest.mark.parametrize("form", GRAMMAR_FORMS)
def test_a_narrow_beam_finds_what_it_does_in_openfsts_composition(
    kaldi, lookahead_graphs, transitions, scores, tmp_path, form
):
    folder = lookahead_graphs(form)
    whole = Decoder(read_fst(compose_with_openfst(kaldi, folder, tmp_path)), transitions, NARROW)
    on_demand = decoder_of(folder, transitions)
    for matrix in scores:
        expected, actual = (each.decode(matrix, lattice=True) for each in (whole, on_demand))
        assert actual.is_complete == expected.is_complete
        assert actual.cost == pytest.approx(
            expected.cost, abs=0.05
        )  # OpenFst rounds what it pushes.
        assert actual.alignment.tolist() == expected.alignment.tolist()
        if expected.is_complete:
            theirs, ours = (
                each.lattice.best(each.lattice.costs(1.0), 3) for each in (expected, actual)
            )
            assert [one.cost for one in ours] == pytest.approx(
                [one.cost for one in theirs], abs=0.05
            )
            assert ours[0].words == theirs[0].words


def test_threads_and_a_cache_that_keeps_being_renewed_change_nothing(
    lookahead_graphs, transitions, scores, monkeypatch
):
    folder = lookahead_graphs("ngram")
    scores = [*scores, np.concatenate(scores)]
    expected = list(map(decoder_of(folder, transitions).decode, scores))
    for module in (decoder, trellis):
        monkeypatch.setattr(module, "KEPT_STATES", 300)
    monkeypatch.setattr(trellis, "_FIRST_TOKENS", 1)
    shared = decoder_of(folder, transitions)
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(shared.decode, scores))
    assert [(one.words, one.cost) for one in actual] == [(one.words, one.cost) for one in expected]

    search = shared.start()
    search.advance(scores[-1])
    assert not search._trellis.table.has_outgrown(10 * 300)
    unbounded = shared.start(lattice=True)
    unbounded.advance(scores[-1])
    assert unbounded._trellis.table.has_outgrown(10 * 300)


@pytest.mark.parametrize("name", ["HCLr.fst", "Gr.fst"])
@given(fraction=st.floats(0, 1, exclude_max=True))
def test_a_cut_file_is_named(lookahead_graphs, transitions, tmp_path_factory, name, fraction):
    folder = shutil.copytree(lookahead_graphs("ngram"), tmp_path_factory.mktemp("cut") / "graph")
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[: int(fraction * len(whole))])
    with pytest.raises(InputError) as error:
        decoder_of(folder, transitions)
    assert error.value.where == str(folder / name)


@pytest.mark.parametrize("name", ["HCLr.fst", "Gr.fst", "disambig_tid.int"])
def test_a_missing_or_empty_file_is_named(lookahead_graphs, transitions, tmp_path, name):
    folder = shutil.copytree(lookahead_graphs("ngram"), tmp_path / "graph")
    for spoil in (lambda path: path.write_bytes(b""), lambda path: path.unlink()):
        spoil(folder / name)
        with pytest.raises(InputError, match=name):
            decoder_of(folder, transitions)


def test_files_that_do_not_belong_together_are_named(lookahead_graphs, an4, transitions, tmp_path):
    folder = shutil.copytree(lookahead_graphs("const"), tmp_path / "graph")
    with pytest.raises(InputError, match=r"HCLr\.fst.*another model"):
        decoder_of(folder, TransitionModel.load(an4 / "tri/final.mdl"))
    for shift in (-10, 10):  # As if for a smaller lexicon, and for a larger one.
        grammar = read_fst(lookahead_graphs("const") / "Gr.fst")
        grammar.arcs["input"] = np.maximum(grammar.arcs["input"] + shift, 1)
        write_fst(folder / "Gr.fst", grammar)
        with pytest.raises(InputError, match=r"Gr\.fst: its words are not numbered"):
            decoder_of(folder, transitions)


def test_a_search_allocates_nothing_of_the_graphs_size(an4, transitions, scores):
    small = read_fst(an4 / "chain/graph/HCLG.fst")
    padding = 4_000_000
    large = replace(
        small,
        first_arc=np.pad(small.first_arc, (0, padding), "edge"),
        final_costs=np.pad(small.final_costs, (0, padding)),
    )
    shared = Decoder(large, transitions, NARROW)
    expected = shared.decode(scores[0], lattice=True)
    tracemalloc.start()
    actual = shared.decode(scores[0], lattice=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual.words == expected.words
    assert peak < padding


def test_the_words_are_vosks(published, an4_test):
    recordings = list(recordings_in(an4_test).values())[::13]
    transcriber = Transcriber(published.v2_lookahead)
    ours = [transcriber(path) for path in recordings]
    texts = [[word.word.replace("OH", "O") for word in words] for words in ours]
    theirs = vosk_words(published.v2_lookahead, recordings)
    assert texts == [[word.replace("OH", "O") for word in words] for words in theirs]
    assert all(word.start < word.end and 0 < word.confidence <= 1 for word in chain(*ours))

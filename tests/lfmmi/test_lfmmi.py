"""The LF-MMI loss and its graphs, against brute force and against Kaldi."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.graph.denominator import Denominator
from nnetbuild.hmm.context import Segments
from nnetbuild.io.fst import Fst, read_fst
from nnetbuild.io.tables import read_archive, read_table
from nnetbuild.lfmmi.denominator import DenominatorMatrices, denominator_posteriors
from nnetbuild.lfmmi.graphs import ChainGraphs
from nnetbuild.lfmmi.numerator import numerator_posteriors
from tests.support.commands import run_ok
from tests.support.threads import on_threads

PDFS = 3
ARCS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, PDFS), st.floats(0, 3)),
    max_size=4,
)
TRANSCRIPTS = ["A B", "B", "A A B", "AB A", ""]


def posteriors_of(denominator, output, lengths, leak):
    matrices = DenominatorMatrices.of(denominator, output)
    return denominator_posteriors(matrices, output, torch.tensor(lengths), leak)


def sum_over_paths(denominator, output, leak):
    """Before each arc, and at the end, a path may stay where it is or jump."""
    graph = denominator.graph
    initial = denominator.initial
    arcs = list(zip(graph.sources, graph.arcs.tolist(), strict=True))
    total = 0
    for path in itertools.product(arcs, repeat=len(output)):
        weight = 1 + leak
        reached = initial
        score = 0
        for frame, (source, (label, _, cost, target)) in zip(output, path, strict=True):
            weight *= (reached[source] + leak * initial[source]) * math.exp(-cost)
            reached = np.eye(graph.num_states)[target]
            score = score + frame[label - 1]
        total = total + weight * score.exp()
    return total.log()


@given(ARCS, st.lists(st.integers(1, 3), min_size=1, max_size=3), st.sampled_from([0, 0.1]))
def test_the_denominator_equals_brute_force(arcs, lengths, leak):
    cycle = [(0, 1, 1, 0.5), (1, 2, 2, 0.1), (2, 0, 3, 1.0)]
    fst = Fst.from_arcs([(s, t, pdf, pdf, cost) for s, t, pdf, cost in cycle + arcs], {2: 0.0})
    denominator = Denominator(fst, PDFS)
    output = (3 * torch.randn(3, len(lengths), PDFS, dtype=torch.float64)).requires_grad_()
    expected = [sum_over_paths(denominator, output[:n, i], leak) for i, n in enumerate(lengths)]
    sum(expected).backward()
    values, gradient = posteriors_of(denominator, output.detach(), lengths, leak)
    torch.testing.assert_close(values, torch.stack(expected).detach())
    torch.testing.assert_close(gradient, output.grad)


@given(ARCS, st.lists(st.integers(0, 6), min_size=1, max_size=40), st.sampled_from([0, 0.1]))
def test_the_compiled_denominator_equals_the_sparse_one(arcs, lengths, leak):
    cycle = [(0, 1, 1, 0.5), (1, 2, 2, 0.1), (2, 0, 3, 1.0)]
    fst = Fst.from_arcs([(s, t, pdf, pdf, cost) for s, t, pdf, cost in cycle + arcs], {2: 0.0})
    denominator = Denominator(fst, PDFS)
    output = 3 * torch.randn(6, len(lengths), PDFS)
    compiled = posteriors_of(denominator, output, lengths, leak)
    sparse = posteriors_of(denominator, output.double(), lengths, leak)
    torch.testing.assert_close(compiled, sparse, atol=1e-5, rtol=1e-5, check_dtype=False)
    with on_threads(2):
        torch.testing.assert_close(posteriors_of(denominator, output, lengths, leak), compiled)


@pytest.fixture(scope="module")
def chain(an4):
    return nnetbuild.ChainGraphs.load(an4 / "chain", an4 / "lang")


@pytest.fixture(scope="module")
def chain_outputs(an4):
    return {k: torch.tensor(v) for k, v in read_table(f"ark:{an4}/chain/output_first2.ark")}


@pytest.mark.parametrize("leak", [0.1, 1e-5])
def test_posteriors_equal_kaldis(leak, chain, chain_outputs, an4, kaldi, tmp_path):
    data = an4 / "test_hires"
    raw = tmp_path / "final.raw"
    kaldi("nnet3-am-copy", "--raw=true", an4 / "chain/final.mdl", raw)
    tables = f"--utt2spk=ark:{data}/utt2spk ark:{data}/cmvn.ark ark:{data}/feats.ark"
    kaldi(
        "nnet3-chain-compute-post",
        "--use-gpu=no",
        "--frame-subsampling-factor=3",
        f"--leaky-hmm-coefficient={leak}",
        raw,
        an4 / "chain/den.fst",
        f"ark:apply-cmvn {tables} ark:- | subset-feats --n=2 ark:- ark:- |",
        f"ark:{tmp_path}/p",
    )
    expected = dict(read_table(f"ark:{tmp_path}/p"))
    outputs = list(chain_outputs.values())
    padded = torch.nn.utils.rnn.pad_sequence(outputs)
    _, posteriors = posteriors_of(chain.denominator, padded, list(map(len, outputs)), leak)
    for index, (key, output) in enumerate(chain_outputs.items()):
        np.testing.assert_allclose(posteriors[: len(output), index], expected[key], atol=1e-4)


def test_our_graphs_of_kaldis_phone_lm_give_kaldis_weights(chain, chain_outputs, an4):
    denominator = Denominator.of(read_fst(an4 / "chain/phone_lm.fst"), chain.hmms)
    for output in chain_outputs.values():
        value, posteriors = posteriors_of(denominator, output[:, None], [len(output)], 0)
        expected = posteriors_of(chain.denominator, output[:, None], [len(output)], 0)
        # Kaldi pushes its weights along the paths, which changes how a chunk starts.
        assert value.item() == pytest.approx(expected[0].item(), abs=2)
        torch.testing.assert_close(posteriors, expected[1], atol=0.02, rtol=0)


def test_kaldis_model_prefers_the_true_transcripts(chain, chain_outputs, an4):
    text = dict(line.split(" ", 1) for line in (an4 / "test_hires/text").read_text().splitlines())
    loss = nnetbuild.LFMMILoss(chain)
    for key, output in chain_outputs.items():
        true, false = (loss(output[None], [words]) / len(output) for words in (text[key], "YES"))
        assert 0 < true < 0.2
        assert false > 1


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lang")
    (folder / "lexicon").write_text("A a\nB b\nB c b\nAB a b\nC c\nD d\n")
    run_ok("lang", "--lexicon", folder / "lexicon", "--dir", folder)
    return nnetbuild.ChainGraphs.flat_start(folder, TRANSCRIPTS, leaves=14)


def paths(numerator, frames):
    """Return each path of this length, as its pdfs and its arcs' indexes."""
    arcs = numerator.arcs.tolist()
    partial = [(0, (), ())]
    for frame in range(frames):
        partial = [
            (target, (*pdfs, pdf), (*taken, index))
            for state, pdfs, taken in partial
            for index, (source, target, pdf, first, end) in enumerate(arcs)
            if source == state and first <= frame < end
        ]
    return [
        (list(pdfs), list(taken)) for state, pdfs, taken in partial if numerator.is_final[state]
    ]


@pytest.mark.parametrize("transcript", [*TRANSCRIPTS, "B B A"])
def test_the_numerator_equals_brute_force(transcript, graphs):
    numerator = graphs.denominator.weigh(graphs.numerator(transcript), 6, 0.1)
    output = torch.randn(7, 1, graphs.num_pdfs, dtype=torch.float64, requires_grad=True)
    scores = [
        output[range(6), 0, pdfs].sum() - numerator.costs[taken].sum()
        for pdfs, taken in paths(numerator, 6)
    ]
    expected = torch.stack(scores).logsumexp(0)
    expected.backward()
    value, gradient = numerator_posteriors([numerator], output.detach())
    assert value.item() == pytest.approx(expected.item())
    torch.testing.assert_close(gradient, output.grad)


@pytest.mark.parametrize("transcript", [*TRANSCRIPTS, "B B A"])
def test_a_weighted_numerator_has_no_dead_ends(transcript, graphs):
    numerator = graphs.denominator.weigh(graphs.numerator(transcript), 60, 0.1)
    used = {*numerator.arcs["source"], *numerator.arcs["target"]}
    assert used == set(range(len(numerator.is_final)))


@given(st.lists(st.integers(3, 9), min_size=1, max_size=3), st.integers(0, 5), st.integers(0, 5))
def test_an_aligned_numerator_keeps_each_phone_within_its_tolerance(graphs, lengths, left, right):
    phones = [1, 9, 13][: len(lengths)]
    bounds = np.cumsum([0, *lengths])
    frames = -(-bounds[-1] // 3)
    numerator = graphs.aligned_numerator(Segments(phones, bounds), 3, (left, right)).fitted(frames)

    def is_allowed(starts):
        owners = np.searchsorted(starts, range(frames), "right")
        return all(bounds[n] - left <= 3 * t < bounds[n + 1] + right for t, n in enumerate(owners))

    ways = itertools.combinations(range(1, frames), len(phones) - 1)
    whole = {tuple(pdfs) for pdfs, _ in paths(numerator, frames)}
    assert len(whole) == sum(map(is_allowed, ways))
    if frames > 2:
        middle = {tuple(pdfs) for pdfs, _ in paths(numerator.chunk(1, frames - 2), frames - 2)}
        assert middle == {pdfs[1:-1] for pdfs in whole}


def test_the_loss_passes_a_gradient_check(graphs):
    loss = nnetbuild.LFMMILoss(graphs, l2_regularize=0.01)
    output = torch.randn(2, 5, graphs.num_pdfs, dtype=torch.float64)
    output[0, 0, 0] = 33
    assert torch.autograd.gradcheck(
        lambda scores: loss(scores, ["A B", ["B"]], [5, 3]), output.requires_grad_()
    )
    assert loss.frames == 8
    assert loss.objective < 0


def test_the_xent_branch_learns_the_numerators_posteriors(graphs):
    output, branch = torch.randn(2, 1, 6, graphs.num_pdfs)
    loss = nnetbuild.LFMMILoss(graphs, xent_regularize=0.5)
    loss(output, ["A B"], [5], branch.requires_grad_()).backward()
    torch.testing.assert_close(branch.grad.sum(2), torch.tensor([[-0.5] * 5 + [0]]))


def test_padding_and_impossible_transcripts_add_nothing(graphs):
    loss = nnetbuild.LFMMILoss(graphs)
    output = 100 * torch.randn(4, 6, graphs.num_pdfs)
    alone = loss(output[:1, :4], ["A B"])
    output[0, 4:] = math.nan
    total = loss(output.requires_grad_(), ["A B", "A A B", "D", "B"], torch.tensor([4, 2, 6, 0]))
    total.backward()
    torch.testing.assert_close(total, alone)
    assert loss.skipped == [1, 2, 3]
    assert output.grad[0, :4].any()
    assert output.grad.isfinite().all()
    assert not output.grad[1:].any()


@pytest.mark.parametrize(
    ("stride", "check", "warnings"), [(1, True, 1), (3, True, 0), (1, False, 0)]
)
def test_frames_that_are_not_subsampled_give_one_warning(stride, check, warnings, an4, caplog):
    test_set = an4 / "test_hires"
    texts = dict(line.split(maxsplit=1) for line in (test_set / "text").read_text().splitlines())
    graphs = ChainGraphs.load(an4 / "chain", an4 / "lang")
    loss = nnetbuild.LFMMILoss(graphs, check_frame_rate=check)
    for key, features in itertools.islice(read_archive(test_set / "feats.ark"), 4):
        loss(torch.zeros(1, len(features[::stride]), graphs.num_pdfs), [texts[key]])
    assert caplog.text.count("seems not to be subsampled") == warnings


def test_any_network_learns_with_any_optimizer(graphs, tmp_path):
    loss = nnetbuild.LFMMILoss(graphs)
    features = torch.randn(4, 9, 5)
    net = torch.nn.Sequential(
        torch.nn.Linear(5, 50), torch.nn.Tanh(), torch.nn.Linear(50, graphs.num_pdfs)
    )
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    objectives = []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss(net(features), TRANSCRIPTS[:4]).backward()
        optimizer.step()
        objectives.append(loss.objective.item())
    assert objectives[0] / 10 < objectives[-1] < 0
    graphs.save(tmp_path)
    stored = nnetbuild.LFMMILoss(ChainGraphs.load(tmp_path, graphs.lang.directory))
    criteria = [stored, copy.deepcopy(stored), copy.deepcopy(loss)]
    values = [criterion(net(features), TRANSCRIPTS[:4]) for criterion in criteria]
    torch.testing.assert_close(values, [loss(net(features), TRANSCRIPTS[:4])] * 3)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((1, 5, 3), (["A"],), r"must be \(1, frames, 14\)"),
        ((1, 5, 14), (["A"], [6]), "lengths must be"),
        ((1, 5, 14), (["a"],), "letter case"),
        ((1, 5, 14), (["A"], None, torch.zeros(1, 5, 14)), "go together"),
    ],
)
def test_mistakes(shape, arguments, message, graphs):
    with pytest.raises(nnetbuild.InputError, match=message):
        nnetbuild.LFMMILoss(graphs)(torch.zeros(shape), *arguments)


@pytest.mark.cuda
def test_cuda_equals_cpu(graphs):
    loss = nnetbuild.LFMMILoss(graphs)
    results = []
    output = torch.randn(4, 9, graphs.num_pdfs)
    for scores in (output.cuda().requires_grad_(), output.requires_grad_()):
        value = loss(scores, TRANSCRIPTS[:4], [9, 5, 7, 8])
        value.backward()
        results.append((value.cpu(), scores.grad.cpu()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

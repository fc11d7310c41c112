"""Following online i-vectors through an utterance."""

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.features.ivector.tables import Track
from nnetbuild.io.long_matrix import as_array
from nnetbuild.io.tables import read_table
from nnetbuild.nnet.inference import Evaluator
from tests.support.commands import run_ok
from tests.support.files import write_matrices
from tests.support.networks import layer, network, splice, wrapped

CPU = torch.device("cpu")
PERIOD = 10


def with_ivector(third_input):
    source = f"Append(Offset(input, -2), input, {third_input}, ReplaceIndex(ivector, t, 0))"
    body = (
        "input-node name=ivector dim=3\n"
        + layer("mix", "Affine", "input-dim=27 output-dim=8", source)
        + layer("state", "Tanh", "dim=8", "mix")
        + layer("final", "Affine", "input-dim=24 output-dim=5", splice("state", [-3, 0, 3]))
    )
    return network(wrapped(8, body, "final"))


def utterance(length):
    """Return random features and i-vectors."""
    random = np.random.default_rng(length)
    features = random.normal(size=(length, 8)).astype(np.float32)
    return features, random.normal(size=(-(-length // PERIOD), 3)).astype(np.float32)


@pytest.mark.parametrize("factor", [1, 3, 4])
def test_a_tdnns_output_is_kaldis(factor, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nnetbuild.save(with_ivector("Offset(input, 1)"), "net.raw")
    utterances = {f"u{length:04}": utterance(length) for length in (*range(1, 175, 3), 1100, 8300)}
    write_matrices(tmp_path / "in.ark", {key: pair[0] for key, pair in utterances.items()})
    write_matrices(tmp_path / "iv.ark", {key: pair[1] for key, pair in utterances.items()})
    arguments = (
        "--online-ivectors=ark:iv.ark",
        f"--online-ivector-period={PERIOD}",
        f"--frame-subsampling-factor={factor}",
        "net.raw",
        "ark:in.ark",
    )
    run_ok("compute", *arguments, "ark:actual.ark")
    kaldi("nnet3-compute", "--use-gpu=no", *arguments, "ark:expected.ark")
    actual = dict(read_table("ark:actual.ark"))
    assert actual.keys() == utterances.keys()
    for key, expected in read_table("ark:expected.ark"):
        np.testing.assert_allclose(actual[key], expected, atol=1e-4)


def test_a_long_utterance_is_computed_a_piece_at_a_time():
    features, rows = utterance(9000)
    evaluator = Evaluator(with_ivector("Offset(input, 1)"), CPU)
    ((_, output),) = evaluator.streamed([("long", features, {"ivector": Track(rows, PERIOD)})])
    assert max(map(len, output.blocks)) <= 1024


@pytest.mark.parametrize("stride", [1, 3])
def test_a_recurrence_keeps_its_state_while_its_ivector_changes(stride):
    evaluator = Evaluator(with_ivector("IfDefined(Offset(state, -1))"), CPU, stride=stride)
    features, rows = utterance(400)
    steady = Track(rows[:1], PERIOD)
    with_first = evaluator(features, {"ivector": rows[0]})
    np.testing.assert_allclose(evaluator(features, {"ivector": steady}), with_first, atol=1e-5)

    changing = Track(rows[:2], period=200)
    output = evaluator(features, {"ivector": changing})
    with_second = evaluator(features, {"ivector": rows[1]})
    np.testing.assert_allclose(output[:30], with_first[:30], atol=1e-5)
    np.testing.assert_allclose(output[-10:], with_second[-10:], atol=1e-2)

    requests = [(size, features[:size], {"ivector": Track(rows, PERIOD)}) for size in (400, 345)]
    for size, together in evaluator.streamed(requests):
        alone = evaluator(features[:size], {"ivector": Track(rows, PERIOD)})
        np.testing.assert_allclose(as_array(together), alone, atol=1e-5)


def test_a_backward_recurrence_gets_the_middle_ivector():
    evaluator = Evaluator(with_ivector("IfDefined(Offset(state, 1))"), CPU)
    features, rows = utterance(125)
    np.testing.assert_array_equal(
        evaluator(features, {"ivector": Track(rows, PERIOD)}),
        evaluator(features, {"ivector": rows[6]}),
    )

"""Model files against Kaldi's: reading, writing, computing with them, and damage."""

import functools
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_table
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.files.model_format import read_model, write_model
from tests.support.commands import refused, run_ok
from tests.support.files import write_matrices
from tests.support.networks import layer, network, wrapped
from tests.support.paths import FIXTURES

MODEL = FIXTURES / "v1/work/model/final.mdl"


@pytest.mark.parametrize("name", ["cnn", "tdnn", "chain"])
def test_kaldis_models_give_kaldis_output(name, an4, tmp_path):
    statistics = dict(read_table(f"scp:{an4}/test_hires/cmvn.scp"))["fcaw"]
    features = dict(read_table(f"scp:{an4}/test_hires/feats.scp"))
    expected = dict(read_table(f"ark:{an4}/{name}/output_first2.ark"))
    mean = statistics[0, :-1] / statistics[0, -1]
    write_matrices(tmp_path / "x.ark", {key: features[key] - mean for key in expected})
    stride = f"--frame-subsampling-factor={3 if name == 'chain' else 1}"
    tables = f"scp:{tmp_path}/x.scp", f"ark:{tmp_path}/y.ark"
    run_ok("compute", stride, an4 / name / "final.mdl", *tables)
    actual = dict(read_table(f"ark:{tmp_path}/y.ark"))
    assert list(actual) == list(expected)
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=2e-4)


@pytest.mark.parametrize("name", ["cnn", "tdnn", "chain"])
def test_kaldis_models_survive_a_trip_through_text(name, an4, kaldi, tmp_path):
    model = an4 / name / "final.mdl"
    run_ok("copy", model, tmp_path / "a.txt", "--binary", "false")
    run_ok("copy", tmp_path / "a.txt", tmp_path / "b.mdl")
    assert (tmp_path / "b.mdl").read_bytes() == model.read_bytes()
    assert kaldi("nnet3-am-info", tmp_path / "a.txt") == kaldi("nnet3-am-info", model)


@pytest.mark.parametrize("binary", [True, False])
def test_chain_transition_models_round_trip(binary, an4, kaldi, tmp_path):
    kaldi("copy-transition-model", an4 / "chain/final.mdl", tmp_path / "kaldi.mdl")
    with (tmp_path / "written.mdl").open("wb") as file:
        writer = Writer(file, binary)
        writer.start_object()
        TransitionModel.load(an4 / "chain/final.mdl").write(writer)
    kaldi("copy-transition-model", tmp_path / "written.mdl", tmp_path / "again.mdl")
    assert (tmp_path / "again.mdl").read_bytes() == (tmp_path / "kaldi.mdl").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ["--ivectors=ark:fixed.ark"],
        ["--ivectors=ark:fixed.ark", "--frame-subsampling-factor=3", "--apply-exp=true"],
        ["--online-ivectors=ark:online.ark", "--online-ivector-period=4"],
    ],
)
def test_compute_options_equal_kaldi(options, kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "Append(Offset(input, -1), Offset(input, 2), ReplaceIndex(ivector, t, 0))"
    body = "input-node name=ivector dim=2\n" + layer(
        "c", "Affine", "input-dim=8 output-dim=3", source
    )
    nnetbuild.save(network(wrapped(3, body, "c")), "a.raw")
    write_matrices(tmp_path / "x.ark", {"u": torch.randn(30, 3)})
    write_matrices(tmp_path / "fixed.ark", {"u": torch.randn(2)}, Writer.vector)
    write_matrices(tmp_path / "online.ark", {"u": torch.randn(8, 2)})
    kaldi("nnet3-compute", "--use-gpu=no", *options, "a.raw", "ark:x.ark", "ark:expected.ark")
    run_ok("compute", *options, "a.raw", "ark:x.ark", "ark:actual.ark")
    actual = dict(read_table("ark:actual.ark"))["u"]
    expected = dict(read_table("ark:expected.ark"))["u"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert "--ivectors" in refused("compute", "a.raw", "ark:x.ark", "ark:actual.ark")


def test_use_priors_subtracts_their_logarithm(tmp_path):
    write_matrices(tmp_path / "x.ark", {"u": torch.randn(5, 8)})
    outputs = []
    for flag in ("--use-priors", "--use-priors=false"):
        run_ok("compute", flag, MODEL, f"ark:{tmp_path}/x.ark", f"ark:{tmp_path}/y.ark")
        outputs.append(dict(read_table(f"ark:{tmp_path}/y.ark"))["u"])
    difference = (outputs[1] - outputs[0])[0]
    np.testing.assert_allclose(difference, np.log(nnetbuild.load(MODEL).priors), atol=1e-5)


def test_init_applies_configs_on_top_of_a_model(tmp_path):
    (tmp_path / "top.config").write_text(
        layer("final", "Affine", "input-dim=16 output-dim=8 param-stddev=0", "relu2")
    )
    run_ok("init", MODEL, tmp_path / "top.config", tmp_path / "new.mdl")
    old = nnetbuild.load(MODEL)
    new = nnetbuild.load(tmp_path / "new.mdl")
    assert torch.equal(new.components["hidden"].weight, old.components["hidden"].weight)
    assert not new.components["final"].weight.any()
    assert new.transitions.states == old.transitions.states
    assert "overwritten" in refused("init", MODEL, tmp_path / "top.config")


def test_old_layouts_are_read(tmp_path):
    nodes = "".join(
        f"component-node name={name} component={name} input={source}\n"
        for name, source in (("a", "input"), ("n", "a"), ("r", "n"))
    )
    (tmp_path / "old.raw").write_text(
        f"<Nnet3>\n{wrapped(2, nodes, 'r')}\n<NumComponents> 3\n"
        "<ComponentName> a <NaturalGradientAffineComponent> <LearningRate> 0.1 "
        "<LinearParams> [\n 3 0\n 0 -3 ] <BiasParams> [ 0 0 ] <RankIn> 1 <RankOut> 1 "
        "<UpdatePeriod> 4 <NumSamplesHistory> 2000 <Alpha> 4 <MaxChangePerSample> 0 <IsGradient> F "
        "<UpdateCount> 0 <ActiveScalingCount> 0 <MaxChangeScaleStats> 0 "
        "<NaturalGradientAffineComponent>\n"
        "<ComponentName> n <NormalizeComponent> <Dim> 2 <ValueAvg> [ ] <DerivAvg> [ ] <Count> 0 "
        "</NormalizeComponent>\n"
        "<ComponentName> r <RectifiedLinearComponent> <Dim> 2 <ValueAvg> [ ] <DerivAvg> [ ] "
        "<Count> 0 </RectifiedLinearComponent>\n</Nnet3>"
    )
    output = nnetbuild.load(tmp_path / "old.raw")(torch.ones(1, 1, 2))
    assert output.flatten().tolist() == pytest.approx([1, 0])


@functools.cache
def model_data(binary):
    stream = io.BytesIO()
    write_model(nnetbuild.load(MODEL), Writer(stream, binary))
    return stream.getvalue()


@given(st.data())
def test_a_cut_model_is_truncated(data):
    whole = model_data(binary=True)
    size = data.draw(st.integers(1, len(whole) - 1))
    with pytest.raises(InputError, match=r"cut\.mdl.*byte \d+.*truncated"):
        read_model(Reader(io.BytesIO(whole[:size]), "cut.mdl"))


@settings(max_examples=5 * settings().max_examples)
@given(st.data(), st.booleans())
def test_a_damaged_model_loads_or_is_refused(data, binary):
    damaged = bytearray(model_data(binary))
    position = data.draw(st.integers(0, len(damaged) - 1))
    damaged[position : position + 1] = data.draw(st.binary(max_size=2) | st.just(b"\x7f"))
    try:
        outcome = read_model(Reader(io.BytesIO(damaged), "bad.mdl")).outputs
    except InputError as error:
        outcome = error.where.startswith("bad.mdl")
    assert outcome

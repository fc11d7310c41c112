"""What every registered component must do. A component joins by listing `examples`."""

import io
import struct

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_table
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.components.layout import Field, Kind, Presence, read_record, write_record
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.nnet.inference import Evaluator
from tests.support.components import EXAMPLES, IN_KALDI, config_of, declared, turn_off, used
from tests.support.files import write_matrices, write_matrix
from tests.support.networks import inputs_for, layer, network, wrapped


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
@pytest.mark.parametrize("training", [True, False])
def test_gradient(name, text, training):
    net = used(name, text).double().train(training)
    turn_off(net, "self_repair_scale")  # It is added to the true gradient.
    names = [key for key, _ in net.named_parameters()]

    def forward(x, *parameters):
        torch.manual_seed(1)
        return torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), (x,))

    x = inputs_for(net, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(forward, (x, *net.parameters()), fast_mode=True)


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
@pytest.mark.parametrize("binary", [True, False])
def test_file_round_trip(name, text, binary, tmp_path):
    net = used(name, text).eval()
    nnetbuild.save(net, tmp_path / "a.raw", binary=binary)
    again = nnetbuild.load(tmp_path / "a.raw").eval()
    x = inputs_for(net)
    assert torch.equal(again(x), net(x))
    assert model_bytes(again) == model_bytes(net)


@pytest.mark.parametrize(("name", "text"), IN_KALDI)
@pytest.mark.parametrize("binary", [True, False])
def test_kaldi_computes_the_same_from_our_file(name, text, binary, kaldi, tmp_path):
    net = used(name, text).eval()
    nnetbuild.save(net, tmp_path / "a.raw", binary=binary)
    x = inputs_for(net, 7, 1)
    write_matrices(tmp_path / "x.ark", {"u": x[0]})
    kaldi("nnet3-compute", "--use-gpu=no", "a.raw", "ark:x.ark", "ark:y.ark", cwd=tmp_path)
    expected = dict(read_table(f"ark:{tmp_path}/y.ark"))["u"]
    np.testing.assert_allclose(Evaluator(net, x.device)(x[0].numpy()), expected, atol=2e-5)


@pytest.mark.parametrize(("name", "text"), IN_KALDI)
def test_we_write_kaldis_file_back_byte_for_byte(name, text, kaldi, tmp_path):
    (tmp_path / "net.config").write_text(config_of(name, text))
    kaldi("nnet3-init", "net.config", "a.raw", cwd=tmp_path)
    kaldi("nnet3-copy", "--binary=false", "a.raw", "a.txt", cwd=tmp_path)
    binary, text_form = (nnetbuild.load(tmp_path / file) for file in ("a.raw", "a.txt"))
    assert model_bytes(binary) == (tmp_path / "a.raw").read_bytes()
    torch.testing.assert_close(text_form.state_dict(), binary.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "text"),
    [e for e in EXAMPLES if not (declared(*e).splice() or declared(*e).pooling())],
)
def test_component_is_a_module_on_rows(name, text):
    net = used(name, text).eval()
    x = inputs_for(net)
    torch.testing.assert_close(net.components["c"](x[0]), net(x)[0])


@pytest.mark.parametrize("options", ["", "block-dim=2 target-rms=0.5", "add-log-stddev=true"])
@pytest.mark.parametrize(("source", "dim"), [("input", 4), ("Append(Offset(input, -1), input)", 8)])
def test_renorm_without_gradients_is_the_same_and_spares_its_input(options, source, dim):
    net = network(
        "input-node name=input dim=4\n"
        + layer("renorm", "Normalize", f"dim={dim} {options}", source)
        + "output-node name=output input=Append(renorm, input)\n"
    )
    x = torch.randn(2, 6, 4)
    x[0, :2] = 0
    expected = net(x.clone().requires_grad_())
    with torch.no_grad():
        assert torch.equal(net(x), expected)


def test_dropout_keeps_values_unscaled_in_training():
    net = network(
        wrapped(100, layer("c", "Dropout", "dim=100 dropout-proportion=0.3", "input"), "c")
    )
    y = net(torch.ones(1, 200, 100))
    assert set(y.unique().tolist()) == {0, 1}
    assert y.mean() == pytest.approx(0.7, abs=0.02)


def test_general_dropout_shares_its_mask_across_time_and_blocks():
    y = alone("GeneralDropout", "dim=40 block-dim=20 time-period=3")(torch.ones(50, 6, 40))
    assert set(y.unique().tolist()) == {0, 2}
    assert torch.equal(y[..., :20], y[..., 20:])
    assert torch.equal(y[:, 0], y[:, 2])
    assert not torch.equal(y[:, 2], y[:, 3])


@pytest.mark.parametrize(
    ("kind", "options", "kept"),
    [
        ("GeneralDropout", "dim=40 specaugment-max-proportion=0.5 specaugment-max-regions=3", 0.75),
        ("GeneralDropout", "dim=40 continuous=true", 1),
        ("SpecAugmentTimeMask", "dim=40 zeroed-proportion=0.2 time-mask-max-frames=20", 0.8),
        ("DropoutMask", "output-dim=40 dropout-proportion=0.3", 0.7),
    ],
)
def test_masks_keep_their_share(kind, options, kept):
    y = alone(kind, options)(torch.ones(400, 200, 40))
    assert y.mean().item() == pytest.approx(kept, abs=0.03)
    assert y.std() > 0.3


def test_a_dropout_mask_never_drops_both_gates():
    assert alone("DropoutMask", "output-dim=3")(torch.ones(10, 100, 3))[..., :2].sum(2).min() == 1


def test_no_op_scales_the_derivative():
    net = network(wrapped(2, layer("c", "NoOp", "dim=2 backprop-scale=0.25", "input"), "c"))
    x = inputs_for(net, requires_grad=True)
    net(x).sum().backward()
    assert torch.equal(net(x), x)
    assert torch.equal(x.grad, torch.full_like(x, 0.25))


def test_batch_norm_ignores_a_minibatch_that_is_not_finite():
    net = used("BatchNormComponent", "dim=6")
    before = model_bytes(net)
    net(inputs_for(net) * torch.inf)
    assert model_bytes(net) == before


def test_batch_norm_in_test_mode_stays_frozen():
    net = used("BatchNormComponent", "dim=6 test-mode=true")
    assert net.components["c"].count == 0


@pytest.mark.parametrize("kind", ["RectifiedLinear", "Sigmoid", "Tanh"])
def test_self_repair_leads_saturated_units_back(kind):
    net = network(wrapped(3, layer("c", kind, "dim=3 self-repair-scale=0.01", "input"), "c"))
    x = (inputs_for(net, 50) / 2 + torch.tensor([-20.0, 0, 20])).requires_grad_()
    (net(x) * 0).sum().backward()
    torch.testing.assert_close(x.grad, 0.01 * torch.tensor([-1, 0, 1]).expand_as(x))


def alone(kind, text):
    return network(config_of(f"{kind}Component", text))


@pytest.mark.parametrize(
    ("kind", "dim", "column"),
    [("LstmNonlinearity", 15, 6), ("GruNonlinearity", 12, 6), ("OutputGruNonlinearity", 9, 3)],
)
def test_self_repair_leads_saturated_cells_back(kind, dim, column):
    net = alone(kind, "cell-dim=3 param-stddev=0 self-repair-scale=0.01")
    x = torch.zeros(2, 5, dim)
    x[..., column : column + 3] = torch.tensor([-20.0, 0, 20])
    (net(x.requires_grad_()) * 0).sum().backward()
    torch.testing.assert_close(x.grad, x.detach() / 20 * 0.01)
    x.grad = None
    (net.eval()(x) * 0).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("clipping-threshold=1", [[1, -1], [0.3, 0.4]]),
        ("clipping-threshold=1 norm-based-clipping=true", [[0.6, -0.8], [0.3, 0.4]]),
        ("clipping-threshold=0", [[0.0, 0], [0, 0]]),
    ],
)
def test_clipping(options, expected):
    x = torch.randn(1, 2, 2, requires_grad=True)
    alone("ClipGradient", f"dim=2 {options}")(x).backward(torch.tensor([[[3, -4], [0.3, 0.4]]]))
    torch.testing.assert_close(x.grad[0], torch.tensor(expected))


@pytest.mark.parametrize(("value", "expected"), [(5.0, [0.5**0.5] * 2), (0.5, [1.0, 0])])
def test_frequent_clipping_leads_large_inputs_down(value, expected):
    options = "dim=2 clipping-threshold=1 norm-based-clipping=true self-repair-target=1"
    net = alone("ClipGradient", options)
    for _ in range(2):
        x = torch.tensor([[[0, value]]], requires_grad=True)
        net(x).backward(torch.tensor([[[9.0, 0]]]))
    torch.testing.assert_close(x.grad.flatten(), torch.tensor(expected))
    assert net.components["c"].to_record()["clipped"] == 2


def test_scales_are_kept_from_zero_but_still_learn():
    net = alone("ScaleAndOffset", "dim=3")
    weight = net.components["c"].weight
    weight.data = torch.tensor([0, -1e-6, 2])
    y = net(torch.ones(1, 1, 3))
    y.sum().backward()
    torch.testing.assert_close(y.flatten(), torch.tensor([1e-4, -1e-4, 2]), atol=0, rtol=1e-5)
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "options", "content", "expected"),
    [
        ("PerElementScale", "vector=FILE", [2, 3], [2, 6]),
        ("NaturalGradientPerElementScale", "scales=FILE", [2, 3], [2, 6]),
        ("PerElementOffset", "vector=FILE", [2, 3], [3, 5]),
        ("PerElementOffset", "vector=FILE dim=2", [2], [3, 4]),
        ("FixedBias", "bias=FILE", [2, 3], [3, 5]),
        ("Linear", "matrix=FILE", [[2, 3]], [8]),
        (
            "Composite",
            "num-components=1 component1='type=LinearComponent matrix=FILE'",
            [[2, 3]],
            [8],
        ),
    ],
)
def test_values_from_a_file(kind, options, content, expected, tmp_path):
    write_matrix(tmp_path / "values", content)
    options = options.replace("FILE", str(tmp_path / "values"))
    net = network(wrapped(2, layer("c", kind, options, "input"), "c"))
    assert net(torch.tensor([[[1.0, 2]]])).flatten().tolist() == expected


TANH = "'type=TanhComponent dim=4'"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Linear", "input-dim=4 output-dim=2 bias-stddev=1", "unknown option 'bias-stddev'"),
        ("Permute", "column-map=0,1,1,3", "lacks 2"),
        ("ElementwiseProduct", "input-dim=4 output-dim=3", "must divide"),
        ("SumGroup", "sizes=4,0", "at least 1"),
        ("SumGroup", "sizes=2,2 input-dim=4", "not both"),
        ("SumGroup", "input-dim=4", "missing option"),
        ("SumGroup", "input-dim=4 output-dim=3", "must divide"),
        ("SumGroup", "sizes=2000000000,2000000000", "above the limit"),
        ("PerElementScale", "param-mean=1", "missing option dim="),
        ("PerElementOffset", "dim=4 block-dim=3", "must divide"),
        ("FixedBias", "", "missing option bias="),
        ("GruNonlinearity", "cell-dim=1 recurrent-dim=2", "cannot be above"),
        ("LstmNonlinearity", "cell-dim=1 sigmoid-self-repair-threshold=0.5", "above the limit"),
        ("RepeatedAffine", "input-dim=4 output-dim=3 num-repeats=2", "must divide output-dim=3"),
        ("BlockAffine", "input-dim=4 output-dim=3 num-blocks=3", "must divide input-dim=4"),
        ("Composite", f"num-components=2 component1={TANH}", "missing option component2="),
        ("Composite", f"num-components=1 component1={TANH} component2={TANH}", "component2 is"),
        ("Composite", "num-components=1 component1='dim=4'", "component1: add .* type="),
        ("Composite", "num-components=1 component1='type=DropoutComponent'", "cannot be part"),
        (
            "Composite",
            f"num-components=2 component1={TANH} component2='type=TanhComponent dim=3'",
            "component1 gives 4 values, but component2 takes 3",
        ),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(nnetbuild.InputError, match=message):
        network(wrapped(4, layer("c", kind, options, "input"), "c"))


def model_file(kind, body):
    nodes = wrapped(2, "component-node name=c component=c input=input\n", "c")
    return f"<Nnet3> \n{nodes}\n<NumComponents> 1 <ComponentName> c <{kind}> {body} </Nnet3> "


def assert_kaldi_reads_the_same(path, kaldi):
    kaldi("nnet3-copy", path, path.with_suffix(".new"))
    assert model_bytes(nnetbuild.load(path)) == path.with_suffix(".new").read_bytes()


RATE = "<LearningRate> 0.5"
AFFINE = "<LinearParams> [ 1\n 2 ] <BiasParams> [ 3 4 ] <IsGradient> F"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("PerElementScale", f"{RATE} <Params> [ 1 2 ] <IsGradient> F"),
        ("PerElementOffset", f"{RATE} <Offsets> [ 1 2 ] <IsGradient> F"),
        (
            "NaturalGradientPerElementScale",
            f"{RATE} <Params> [ 1 2 ] <IsGradient> F <Rank> 8 <UpdatePeriod> 10 "
            "<NumSamplesHistory> 2000 <Alpha> 4 <MaxChangePerMinibatch> 0.5",
        ),
        (
            "ClipGradient",
            "<Dim> 2 <ClippingThreshold> 15 <NormBasedClipping> T <NumElementsClipped> 7 "
            "<NumElementsProcessed> 1000003",
        ),
        ("RepeatedAffine", f"{RATE} <NumRepeats> 2 {AFFINE}"),
        ("BlockAffine", f"{RATE} <NumBlocks> 2 {AFFINE}"),
        ("ConstantFunction", "<InputDim> 2 <Output> [ 1 ] <IsUpdatable> T <UseNaturalGradient> T"),
        (
            "Composite",
            "<MaxRowsProcess> 64 <NumComponents> 1 "
            "<SumGroupComponent> <Sizes> [ 2 ] <SumGroupComponent>",
        ),
    ],
)
def test_older_layouts(kind, body, kaldi, tmp_path):
    (tmp_path / "a.raw").write_text(model_file(f"{kind}Component", f"{body} </{kind}Component>"))
    assert_kaldi_reads_the_same(tmp_path / "a.raw", kaldi)


def test_a_column_map_of_floats(kaldi, tmp_path):
    new = model_bytes(alone("Permute", "column-map=1,0,2"))
    integers, floats = struct.pack("<b4i", 4, 3, 1, 0, 2), struct.pack("<bi3f", 4, 3, 1, 0, 0)
    assert integers in new
    (tmp_path / "a.raw").write_bytes(new.replace(integers, b"FV " + floats))
    assert_kaldi_reads_the_same(tmp_path / "a.raw", kaldi)


def test_options_that_kaldi_cannot_read_survive_in_a_file_that_it_can(kaldi, tmp_path):
    part = "type=ConstantFunctionComponent input-dim=2 output-dim=2 max-change=0.5"
    nnetbuild.save(alone("Composite", f"num-components=1 component1='{part}'"), tmp_path / "a.raw")
    kaldi("nnet3-info", tmp_path / "a.raw")
    assert nnetbuild.load(tmp_path / "a.raw").components["c"].component1.options.max_change == 0.5


@pytest.mark.parametrize("binary", [True, False])
def test_layout_of_pairs_and_flags(binary):
    layout = (
        Field("Pairs", Kind.INTEGER_PAIRS),
        Field("On", Kind.FLAG, Presence.IF_SET),
        Field("Off", Kind.FLAG, Presence.IF_SET),
        Field("Absent", Kind.INTEGER, Presence.IF_SET),
        Field("", Kind.INTEGER, name="absent_too"),
        Field("Empty", Kind.INTEGERS),
    )
    record = {"pairs": ((-1, 0), (2, 3)), "on": True, "empty": ()}
    stream = io.BytesIO()
    write_record(Writer(stream, binary), layout, record)
    assert binary or stream.getvalue() == b"<Pairs> [ -1,0 2,3 ]\n<On> <Empty> [ ]\n"
    reader = Reader(io.BytesIO(stream.getvalue()), "test")
    reader.binary = binary
    assert read_record(reader, layout) == record

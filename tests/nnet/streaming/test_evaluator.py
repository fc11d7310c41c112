"""A stream's output is that of the whole utterance, however its frames are cut up."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.features.pieces import joined
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.streaming import steps
from nnetbuild.nnet.streaming.evaluator import StreamingNetwork, obstacle_to_streaming
from tests.support.networks import layer, network, wrapped
from tests.support.strategies import convolutional_configs

CPU = torch.device("cpu")
XCONFIGS = {
    "tdnnf": """
        relu-batchnorm-layer name=a dim=40 input=Append(-1,0,1,ReplaceIndex(ivector,t,0))
        tdnnf-layer name=b dim=40 bottleneck-dim=8 time-stride=1
        tdnnf-layer name=c dim=40 bottleneck-dim=8 time-stride=0
        tdnnf-layer name=d dim=40 bottleneck-dim=8 time-stride=3
        prefinal-layer name=e small-dim=8 big-dim=20""",
    "cnn": """
        linear-component name=a dim=6 input=ReplaceIndex(ivector,t,0)
        combine-feature-maps-layer name=b input=Append(input,a) num-filters1=1 num-filters2=1 \
            height=6
        conv-relu-batchnorm-layer name=c height-in=6 height-out=6 time-offsets=-1,0,1 \
            height-offsets=-1,0,1 num-filters-out=3 required-time-offsets=-1,0,1
        conv-relu-batchnorm-layer name=d height-in=6 height-out=6 time-offsets=-3,0 \
            height-offsets=-1,0,1 num-filters-out=2 required-time-offsets=0""",
    "lstm": """
        relu-renorm-layer name=a dim=12 input=Append(-2,0,2,ReplaceIndex(ivector,t,0))
        fast-lstmp-layer name=b cell-dim=8 recurrent-projection-dim=3 \
            non-recurrent-projection-dim=2 delay=-3 decay-time=20
        relu-batchnorm-layer name=c dim=12 input=Append(-3,0,3)
        fast-opgru-layer name=d cell-dim=8 recurrent-projection-dim=3 \
            non-recurrent-projection-dim=2 delay=-1""",
}


def from_xconfig(layers, folder):
    path = folder / "net.xconfig"
    inputs = "input dim=4 name=ivector\ninput dim=6 name=input"
    path.write_text(f"{inputs}\n{layers}\noutput-layer name=output dim=5")
    return randomized(nnetbuild.load(path))


def randomized(net):
    torch.manual_seed(0)
    for name, tensor in net.state_dict().items():
        if name.endswith(("variance", "count")):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("weight", "bias", "mean")):
            tensor.add_(0.2 * torch.randn(tensor.shape))
    return net


def streamed(streaming, frames, cuts):
    stream = streaming.start()
    blocks = [stream.accept(block) for block in np.split(frames, sorted(cuts))]
    return joined([*blocks, stream.finish()])


def check_against_whole(net, stride, length, cuts, extra_left=0):
    random = np.random.default_rng(length)
    frames = random.standard_normal((length, net.inputs["input"]), np.float32)
    vectors = {"ivector": random.standard_normal(4, np.float32)} if len(net.inputs) > 1 else {}
    whole = Evaluator(net, CPU, stride=stride, extra_context=(extra_left, 0))(frames, vectors)
    rows = np.hstack([frames, *(np.tile(vector, (length, 1)) for vector in vectors.values())])
    streaming = StreamingNetwork(net, stride, extra_left)
    spoiled = streaming.start()
    spoiled.run(np.full_like(rows, np.nan))
    streaming.recycle(spoiled)  # Nothing that it leaves in its buffers may be read.
    output = streamed(streaming, rows, cuts)
    np.testing.assert_allclose(output, whole, atol=1e-4 * max(1, abs(whole).max()))


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("name", XCONFIGS)
def test_kaldis_kinds_of_network(name, stride, tmp_path):
    net = from_xconfig(XCONFIGS[name], tmp_path)
    check_against_whole(net, stride, 230, cuts=[0, 1, 2, 7, 7, 229])
    check_against_whole(net, stride, 2, cuts=[1], extra_left=5)


@settings(max_examples=settings().max_examples // 4)
@given(st.sets(st.tuples(st.integers(-2, 2), st.integers(-3, 3)), min_size=1), st.data())
def test_convolutions_with_any_offsets_and_heights(pairs, data):
    step, height = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    heights = [offset for _, offset in pairs]
    assume(max(heights) >= 0 and (height - 1) * step + min(heights) < 6)
    offsets = ";".join(f"{time},{offset}" for time, offset in pairs)
    shape = f"height-in=6 height-out={height} height-subsample-out={step} offsets={offsets}"
    filters = "num-filters-in=2 num-filters-out=3"
    block = data.draw(st.sampled_from([1, 3, 3 * height]))
    body = layer("norm", "BatchNorm", "dim=12 block-dim=2", "input")
    body += layer("conv", "TimeHeightConvolution", f"{shape} {filters}", "norm")
    body += layer("relu", "RectifiedLinear", f"dim={3 * height}", "conv")
    body += layer("top", "BatchNorm", f"dim={3 * height} block-dim={block}", "relu")
    check_against_whole(randomized(network(wrapped(12, body, "top"))), 1, 200, cuts=[3])


@st.composite
def causal_configs(draw):
    """Layers that read earlier ones and perhaps themselves, with every kind of choice."""
    body, nodes = "", ["input"]
    for index in range(draw(st.integers(1, 3))):
        name = f"n{index}"
        near = st.builds("Offset({}, {})".format, st.sampled_from(nodes), st.integers(-2, 3))
        past = st.builds("Offset({}, {})".format, st.sampled_from(nodes), st.integers(-6, 0))
        optional = (
            st.builds("IfDefined({})".format, past)
            | st.builds("Failover({}, {})".format, past, near)
            | st.builds("Sum(Const(0.5, 2), IfDefined(Sum({}, {})))".format, past, past)
        )
        parts = [draw(st.sampled_from(nodes[-1:])), draw(near), draw(optional)]
        delays = draw(st.sampled_from([[], [-1], [-3], [-1, -2]]))
        parts += [f"IfDefined(Offset({name}, {delay}))" for delay in delays]
        options = f"input-dim={2 * len(parts)} output-dim=3"
        body += layer(f"{name}.affine", "Affine", options, f"Append({', '.join(parts)})")
        body += layer(f"{name}.tanh", "Tanh", "dim=3", f"{name}.affine")
        body += f"dim-range-node name={name} input-node={name}.tanh dim-offset=1 dim=2\n"
        nodes.append(name)
    return wrapped(2, body, nodes[-1])


@settings(max_examples=settings().max_examples // 2)
@given(
    causal_configs() | convolutional_configs(),
    st.integers(1, 4),
    st.integers(1, 40),
    st.lists(st.integers(0, 40), max_size=5),
)
def test_random_networks(config, stride, length, cuts):
    net = randomized(network(config))
    assume(not obstacle_to_streaming(net.graph))
    check_against_whole(net, stride, length, cuts)


@pytest.mark.parametrize("name", XCONFIGS)
def test_no_frame_is_computed_twice(name, tmp_path, monkeypatch):
    computed = Counter()
    for kind in (steps.LayerStep, steps.ConvolutionStep, steps.ScaleStep, steps.ComponentStep):

        def counted(step, start, stop, frame, run=kind.run):
            computed.update((step, frame + row * step.grid.step) for row in range(stop - start))
            run(step, start, stop, frame)

        monkeypatch.setattr(kind, "run", counted)
    streaming = StreamingNetwork(from_xconfig(XCONFIGS[name], tmp_path), stride=3)
    streamed(streaming, np.ones((50, 10), np.float32), range(0, 50, 4))
    assert set(computed.values()) == {1}
    if name == "tdnnf":  # One call for each affine map, the log-softmax and the output.
        assert len({step for step, _ in computed}) == 12


def test_output_comes_as_soon_as_its_context_has(tmp_path):
    net = from_xconfig(XCONFIGS["tdnnf"], tmp_path)
    stream = StreamingNetwork(net, stride=3).start()
    counts = [len(stream.accept(np.ones((1, 10), np.float32))) for _ in range(20)]
    arrivals = np.flatnonzero(counts)
    assert arrivals[0] == net.right_context
    assert all(later - earlier == 3 for earlier, later in pairwise(arrivals))


@pytest.mark.parametrize(
    ("layers", "remedy"),
    [
        ("fast-lstm-layer name=a cell-dim=4 delay=3", "delay=-3"),
        (
            "stats-layer name=s config=mean(-9:3:9:9)\n"
            "relu-layer name=a dim=4 input=Append(input,s)",
            "stats-layer",
        ),
    ],
)
def test_a_network_that_cannot_stream_says_what_would(layers, remedy, tmp_path):
    assert remedy in obstacle_to_streaming(from_xconfig(layers, tmp_path).graph)

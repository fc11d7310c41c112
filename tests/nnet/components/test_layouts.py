"""Components in model files: older layouts, and fields that only some files have."""

import io
import struct

import pytest

import nnetbuild
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.components.layout import Field, Kind, Presence, read_record, write_record
from nnetbuild.nnet.files.sources import model_bytes
from tests.support.components import config_of
from tests.support.networks import network, wrapped


def model_file(kind, body):
    """Return the text of a model whose one component has the given fields."""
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
    new = model_bytes(network(config_of("PermuteComponent", "column-map=1,0,2")))
    integers = struct.pack("<b4i", 4, 3, 1, 0, 2)
    floats = struct.pack("<bi3f", 4, 3, 1, 0, 0)
    assert integers in new
    (tmp_path / "a.raw").write_bytes(new.replace(integers, b"FV " + floats))
    assert_kaldi_reads_the_same(tmp_path / "a.raw", kaldi)


def test_options_that_kaldi_cannot_read_survive_in_a_file_that_it_can(kaldi, tmp_path):
    part = "type=ConstantFunctionComponent input-dim=2 output-dim=2 max-change=0.5"
    net = network(config_of("CompositeComponent", f"num-components=1 component1='{part}'"))
    nnetbuild.save(net, tmp_path / "a.raw")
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
    if not binary:
        assert stream.getvalue() == b"<Pairs> [ -1,0 2,3 ]\n<On> <Empty> [ ]\n"
    reader = Reader(io.BytesIO(stream.getvalue()), "test")
    reader.binary = binary
    assert read_record(reader, layout) == record

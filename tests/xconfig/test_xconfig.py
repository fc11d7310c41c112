"""Expanding xconfigs: against Kaldi's scripts, layer by layer, and with mistakes."""

import hashlib
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from nnetbuild.config.lines import parse_lines
from nnetbuild.errors import InputError
from nnetbuild.io.text import Place, read_lines
from nnetbuild.nnet.files.sources import read_network
from nnetbuild.settings import settings_of
from nnetbuild.xconfig.expansion import expand, is_xconfig
from nnetbuild.xconfig.output import Transform
from nnetbuild.xconfig.registry import LAYER_TYPES
from tests.support.commands import refused, run_ok
from tests.support.networks import network
from tests.support.paths import FIXTURES, ROOT

_TOKEN = re.compile(r"[(),]|[^\s(),]+")


def lines_of(text, **variables):
    rows = enumerate(text.splitlines(), 1)
    return parse_lines(((Place("net.xconfig", number), row) for number, row in rows), variables)


def token_value(token):
    try:
        return float(f"{float(token):.10g}")
    except ValueError:
        return token


def meaning(lines):
    """Return the lines by keyword and name, without their order, spacing or spelling of numbers."""
    by_name = {
        (line.keyword, line.values["name"]): {
            key: [token_value(token) for token in _TOKEN.findall(text)]
            for key, text in line.values.items()
        }
        for line in lines
    }
    assert len(by_name) == len(lines)
    return by_name


def test_published_recipes_expand_as_in_kaldi(shared):
    folders = sorted(path.parent for path in shared.glob("conformance/xconfig/*/network.xconfig"))
    assert len(folders) == 185
    for folder in folders:
        source = parse_lines(read_lines(folder / "network.xconfig"), {})
        expected = parse_lines(read_lines(folder / "final.config"), {})
        assert is_xconfig(source)
        assert not is_xconfig(expected)
        expansion = expand(source)
        assert meaning(expansion.lines) == meaning(expected), folder.name
        written = lines_of(expansion.text())
        assert [line.values for line in written] == [line.values for line in expansion.lines]

        facts = json.loads((folder / "expected.json").read_text())
        assert sorted(expansion.files) == sorted(facts.get("matrices_written_by_xconfig", []))
        shapes = {name: list(matrix.shape) for name, matrix in expansion.files.items()}
        for name, transform in expansion.transforms.items():
            shapes[name] = [transform.output_dim, transform.input_dim + 1]
        assert shapes == facts["matrices"], folder.name


_HEAD = "input name=input dim=48\n"
_CONV = "height-in=8 height-out=8 num-filters-out=6"
_OFFSETS = "height-offsets=-1,0,1 time-offsets=-3,0,3"
_PROJECTED = "cell-dim=32 recurrent-projection-dim=8 non-recurrent-projection-dim=4 delay=-3"
_NEEDED = {  # The options that a type needs, by the first pattern that its name matches.
    "^input": "dim=3",
    "noconv": _CONV,
    "conv3d": "num-filters=4 filt-y-dim=3",
    "conv-": f"{_CONV} {_OFFSETS}",
    "maxpool": "pool-y-size=4",
    "res-block": "height=8",
    "res2-block": "height=8 num-filters=6",
    "attention": "key-dim=4 value-dim=5 num-left-inputs=2 num-right-inputs=3 num-heads=2",
    "lstmp|pgru": _PROJECTED,
    "lstmb": "cell-dim=32 bottleneck-dim=8",
    "lstm|gru": "cell-dim=32",
    "tdnnf": "dim=48 bottleneck-dim=8",
    "prefinal": "big-dim=64 small-dim=16",
    "stats": "config=mean+stddev+count(-6:1:3:9)",
    "combine": "height=8 num-filters1=1 num-filters2=2 num-filters3=3",
    "fixed-affine|idct": "affine-transform-file=m.mat",
    "average|range|linear|affine|output-|relu|sigmoid|tanh|batchnorm-layer": "dim=12",
    "": "",
}


def example(kind):
    needed = next(options for pattern, options in _NEEDED.items() if re.search(pattern, kind))
    return f"{kind} name=a {needed}".strip()


def line_text(kind, pairs):
    return " ".join([kind, *(f"{key}={value}" for key, value in pairs.items())])


def in_network(line):
    """Return an xconfig in which `line` stands between an input and an output."""
    return _HEAD + line + ("" if line.startswith("output") else "\noutput name=output")


def expanded(text, **arguments):
    return expand(lines_of(text), **arguments)


def values_of(text, name, keyword="component"):
    lines = [line for line in expanded(text).lines if line.keyword == keyword]
    return next(line.values for line in lines if line.values["name"] == name)


def digest(lines):
    text = json.dumps(sorted(meaning(lines).items()), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def test_every_layer_type_expands_as_in_kaldi():
    """The fixture holds the digest of what Kaldi's scripts make of each line."""
    rows = (FIXTURES / "xconfig_digests.txt").read_text().splitlines()
    cases = [row.split(None, 1) for row in rows]
    for expected, line in cases:
        assert digest(expanded(in_network(line)).lines) == expected, line
    not_in_kaldi = set(LAYER_TYPES) - {line.split()[0] for _, line in cases}
    assert all(kind.startswith(("conv3d-", "maxpool-")) for kind in not_in_kaldi)


def changed_value(option, current):
    """Return a value for `option` that is neither its default nor `current`."""
    if option.rule.choices:
        return next(choice for choice in reversed(option.rule.choices) if choice != option.default)
    if option.kind is bool:
        return str(not option.default).lower()
    if option.kind is str:
        return {"input": "-1", "affine_transform_file": "n.mat"}.get(option.name, '"rank-in=3"')
    if option.kind is float:
        return "0.125"
    return "3" if current == "2" else "2"


@pytest.mark.parametrize("kind", LAYER_TYPES)
def test_no_option_is_silently_ignored(kind, caplog):
    line = example(kind)
    given_values = lines_of(line)[0].values
    plain = expanded(in_network(line))
    assert not caplog.records
    for option in settings_of(LAYER_TYPES[kind].options_type).values():
        value = changed_value(option, given_values.get(option.dashed))
        pairs = {**given_values, option.dashed: value}
        caplog.clear()
        try:
            changed = expanded(in_network(line_text(kind, pairs)))
        except InputError:
            continue
        same = (changed.text(), changed.transforms) == (plain.text(), plain.transforms)
        if same and all(np.array_equal(changed.files[k], m) for k, m in plain.files.items()):
            # With one plane the two orders are the same row.
            assert option.dashed in caplog.text or option.name == "input_vectorization_order"


def test_the_first_of_two_settings_is_used_with_a_warning(caplog):
    text = _HEAD + 'relu-layer name=a max-change=2 ng-affine-options="max-change=3 rank-in=5"'
    values = values_of(text, "a.affine")
    assert (values["max-change"], values["rank-in"]) == ("3", "5")
    assert "net.xconfig:2: max-change gives way" in caplog.text


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("Append(-1,0, +2)", "Append(Offset(b.relu, -1), b.relu, Offset(b.relu, 2))"),
        ("Sum(a@-2, [-1], [-2]@1)", "Sum(Offset(a.tanh, -2), b.relu, Offset(a.tanh, 1))"),
        ("Append([-2].affine@3, b.affine)", "Append(Offset(a.affine, 3), b.affine)"),
        ("Failover(Round(0,3),Const(1,4))", "Failover(Round(b.relu, 3), Const(1.0, 4))"),
        ("IfDefined(Switch(a,Scale(-2,b)))", "IfDefined(Switch(a.tanh, Scale(-2.0, b.relu)))"),
        ("ReplaceIndex(input, t, 0)", "ReplaceIndex(input, t, 0)"),
    ],
)
def test_descriptors(short, long):
    text = f"{_HEAD}tanh-layer name=a dim=4\nrelu-layer name=b\noutput name=o input={short}"
    assert values_of(text, "o", "output-node")["input"] == long


def test_minus_one_and_nothing_leave_an_option_out():
    spelled = "tdnnf-layer name=a dim=48 bottleneck-dim=8 dropout-proportion=-1.0\n"
    spelled += "relu-layer name=b dim=-1 bottleneck-dim=-1 l2-regularize= ng-affine-options="
    plain = "tdnnf-layer name=a dim=48 bottleneck-dim=8\nrelu-layer name=b"
    assert expanded(_HEAD + spelled).text() == expanded(_HEAD + plain).text()


def test_modifiers_stand_in_any_order():
    text = _HEAD + "tanh-dropout-renorm-layer name=a\noutput name=output"
    net = network(expanded(text).text())
    assert list(net.components) == ["a.affine", "a.tanh", "a.dropout", "a.renorm"]


def test_layers_read_and_replace_the_nodes_of_a_model():
    text = "output-layer name=output input=tdnn.relu dim=7\nrelu-layer name=b input=output.affine"
    lines = expanded(text, existing={"tdnn.relu": 20, "output.affine": 99, "output": 99}).lines
    affines = [line.values for line in lines if "input-dim" in line.values]
    sizes = {affine["name"]: affine["input-dim"] for affine in affines}
    assert sizes == {"output.affine": "20", "b.affine": "7"}


def test_lines_keep_the_place_of_their_layer():
    lines = expanded(f"{_HEAD}\n# A comment.\nrelu-layer name=a").lines
    assert [line.place.line for line in lines] == [1, 4, 4, 4, 4]


def test_matrices():
    text = _HEAD + "idct-layer name=a\nfixed-affine-layer name=b input=Append(0,1) dim=9 delay=2"
    expansion = expanded(text + ' affine-transform-file="x y=1.mat"')
    assert expansion.transforms == {"x y=1.mat": Transform("b", 96, 9, 2)}
    assert lines_of(expansion.text())[-2].values["matrix"] == "x y=1.mat"

    index = np.arange(48)
    dct = np.cos(np.pi * np.outer(index, index + 0.5) / 48)
    dct /= np.linalg.norm(dct, axis=1, keepdims=True)
    lifted = (1 + 11 * np.sin(np.pi * index / 22))[:, None] * dct
    assert np.allclose(expansion.files["a.mat"][:, :-1] @ lifted, np.eye(48), atol=1e-5)
    assert not expansion.files["a.mat"][:, -1].any()


def test_a_stray_line_does_not_change_the_kind_of_file():
    config = "input name=i dim=3\ncomponent name=c type=X\noutput-node name=o input=i"
    assert not is_xconfig(lines_of(config))
    assert not is_xconfig([])
    assert is_xconfig(lines_of("input-node name=i dim=3\nrelu-layer name=a\noutput name=o"))


@pytest.mark.parametrize(
    ("before", "options", "expected"),
    [
        ("", "", "1 48 1 zyx"),
        ("", "input=Append(-2,0,2)", "3 48 1 zyx"),
        ("", "input=Append(-1,0,1) input-z-dim=3", "3 16 3 yzx"),
        ("", "input-y-dim=12 input-vectorization-order=zyx", "1 12 4 zyx"),
        ("", "input-x-dim=4", "4 12 1 zyx"),
        ("delta-layer name=d\nbatchnorm-component name=b", "input=Append(0,1)", "2 48 3 yzx"),
        ("relu-layer name=b", "input=Append(input@-1, -1, input, 0)", "2 48 2 yzx"),
        ("no-op-component name=b input=Append(0,1,2)", "", "3 48 1 zyx"),
        (f"conv-relu-layer name=b {_CONV} {_OFFSETS}", "input=Append(0,1)", "2 8 6 zyx"),
        ("relu-layer name=b dim=12", "input=Append(input,b) input-y-dim=12 input-z-dim=5",
         "1 12 5 yzx"),
    ],
)  # fmt: skip
def test_the_volume_is_worked_out(before, options, expected):
    values = values_of(f"{_HEAD}{before}\nconv3d-layer name=a num-filters=2 {options}", "a.conv")
    keys = "input-x-dim", "input-y-dim", "input-z-dim", "input-vectorization-order"
    assert " ".join(values[key] for key in keys) == expected


def test_a_convolution_works_out_its_heights():
    lines = f"""input name=input dim=23
        conv-relu-layer name=a num-filters-out=4 height-subsample-out=2 {_OFFSETS}
        conv-layer name=b num-filters-out=2 {_OFFSETS}"""
    for name, expected in [("a.conv", ["23", "11", "1"]), ("b.conv", ["11", "11", "4"])]:
        values = values_of(lines, name)
        assert [values[key] for key in ("height-in", "height-out", "num-filters-in")] == expected


def test_conv3d_and_maxpool_compute_what_torch_does():
    text = """
        input name=input dim=36
        maxpool-layer name=first input=Append(-2,-1,0,1,2) input-z-dim=3 pool-y-size=2
        conv3d-relu-layer name=a num-filters=4 filt-x-dim=2 filt-y-dim=3 filt-z-dim=2 pad-y-dim=1
        maxpool-layer name=second pool-x-size=2 pool-x-step=1 pool-y-size=3
        conv3d-layer name=b num-filters=5 filt-x-dim=2 filt-y-dim=1
        output name=output
    """
    net = network(expanded(text).text()).eval()
    features = torch.randn(1, 5, 36)

    def convolve(volume, name, extent, padding):
        component = net.components[name]
        filters = component.weight.reshape(-1, 1, *extent)
        output = functional.conv3d(volume[None, None], filters, component.bias, padding=padding)
        return output[0].permute(1, 2, 3, 0).flatten(2)

    volume = features.reshape(5, 3, 12).transpose(1, 2)
    volume = functional.max_pool3d(volume[None], (1, 2, 1))[0]
    volume = convolve(volume, "a.conv", (2, 3, 2), (0, 1, 0)).relu()
    volume = functional.max_pool3d(volume[None], (2, 3, 1), (1, 3, 1))[0]
    volume = convolve(volume, "b.conv", (2, 1, 8), 0)
    torch.testing.assert_close(net(features).flatten(), volume.flatten())


def test_the_example_in_the_manual_builds():
    page = (ROOT / "docs/xconfig.md").read_text()
    text = re.search(r"(?m)(^    input .*\n(?:    .*\n)+)", page)[0]
    net = network(expand(lines_of(text, feat_dim=40, num_targets=62)).text())
    assert net.outputs == {"output": 62}
    assert all(f"`{kind}`" in page for kind in LAYER_TYPES if not re.search("conv|attention", kind))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("relu-batchnrom-layer name=a", "did you mean 'relu-batchnorm-layer'"),
        ("relu-relu-layer name=a", "unknown layer type"),
        ("conv-attention-layer name=a", "unknown layer type"),
        ("component name=a type=NoOpComponent", "starts a config line"),
        ("relu-layer dim=3", "missing option name="),
        ("relu-layer nme=a", "did you mean 'name'"),
        ("relu-layer name=1a", "not a valid name"),
        ("relu-layer name=input", "already defined on line 1"),
        ("relu-layer name=a l2-regularise=1", "did you mean 'l2-regularize'"),
        ("relu-layer name=a dim=1.5", "whole number"),
        ("relu-layer name=a dim=99999999999", "above the limit"),
        ("relu-layer name=a l2-regularize=-1", "at least 0"),
        ("relu-layer name=a input=inptu", "did you mean 'input'"),
        ("relu-layer name=a input=a", "only those above it"),
        ("relu-layer name=a input=[-2]", "no layer 2 lines above"),
        ("relu-layer name=a input=Apend(0,1)", "did you mean 'Append'"),
        ("relu-layer name=a input=Append(0,1", "expected ',' or ')'"),
        ("relu-layer name=a input=0,1", "join several inputs"),
        ("relu-layer name=a input=Offset(input)", "needs 2 arguments"),
        ("relu-layer name=a input=IfDefined(0,1)", "too many"),
        ("relu-layer name=a input=input@x", "whole number"),
        ("relu-layer name=a input=Sum(0, Append(0,1))", "has 48 and"),
        ("relu-layer name=a input=" + "Sum(" * 5000, "nested deeper"),
        ("relu-layer name=a add-log-stddev=true", "ends in renorm"),
        ("relu-layer name=a bottleneck-dim=48", "less than dim=48"),
        ('relu-layer name=a ng-affine-options="input-dim=3"', "cannot set"),
        ("output-layer name=o dim=3\nrelu-layer name=a", "'o.log-softmax'"),
        ("relu-layer name=a\nno-op-component name=a.relu", "also makes a component"),
        ("tdnnf-layer name=a dim=64 bottleneck-dim=8", "bypass-scale=0"),
        ("tdnnf-layer name=a dim=48", "missing option bottleneck-dim="),
        ("lstm-layer name=a delay=0", "delay cannot be 0"),
        ("lstm-layer name=a delay=-3 decay-time=3", "longer than the delay"),
        ("lstmp-layer name=a cell-dim=8 recurrent-projection-dim=5", "more than cell-dim"),
        ("stats-layer name=a config=mean(-5:1:3:9)", "multiples"),
        ("stats-layer name=a config=median(0:1:1:9)", "must look like"),
        ("delta-layer name=a input=Append(0,1)", "must be one node"),
        ("dim-range-component name=a dim=40 dim-offset=9", "reach past"),
        (
            "idct-layer name=a\nidct-layer name=b dim=9 affine-transform-file=a.mat",
            "another matrix",
        ),
        (f"conv-layer name=a {_CONV}", "missing option height-offsets="),
        (f"conv-layer name=a {_CONV} height-offsets=1,0 time-offsets=0", "increasing"),
        (f"conv-layer name=a {_CONV} {_OFFSETS} height-subsample-out=2", "cover the input"),
        ("res-block name=a height=7", "does not divide"),
        ("res2-block name=a num-filters=6 height-in=8 height-out=2", "about half"),
        ("conv3d-layer name=a num-filters=2 filt-x-dim=3", "splice more frames"),
        ("conv3d-layer name=a num-filters=2 input-z-dim=5", "input-z-dim=5 does not fit"),
        ("conv3d-layer name=a num-filters=2 input=Append(0,Const(1,5))", "give two of"),
        ("maxpool-layer name=a pool-y-size=49", "y size of 48"),
    ],
    ids=lambda text: text[:50],
)
def test_mistakes_are_reported_at_their_line(text, words):
    with pytest.raises(InputError) as caught:
        expanded(_HEAD + text)
    assert caught.value.where == f"net.xconfig:{1 + len(text.splitlines())}"
    assert words in caught.value.problem


def test_a_descriptor_cannot_grow_without_bound():
    block = "res-block name=b{} height=8 bypass-source=input input=Sum(0,0)\n"
    with pytest.raises(InputError, match="expands to more than"):
        expanded(_HEAD + "".join(map(block.format, range(60))))


_ODD_VALUES = [
    "", "0", "1", "2", "3", "7", "48", "-1", "-2", "0.5", "1e-320", "1e308", "nan", "9" * 30,
    "true", "1,0", "-1,,1", "[-1]", "[0]", "[-9].x", "Append(-1,0,1)", "Append()", "a@", "@",
    "Const(1,6)", "Sum(0,input)", "l0", "l0.affine", "mean(0:0:0:0)", '"self=1 x=2"', '"="',
]  # fmt: skip


@st.composite
def altered_xconfigs(draw):
    rows = []
    for number, kind in enumerate(draw(st.lists(st.sampled_from(list(LAYER_TYPES)), max_size=3))):
        keys = [option.dashed for option in settings_of(LAYER_TYPES[kind].options_type).values()]
        pairs = {**lines_of(example(kind))[0].values, "name": f"l{number}"}
        changes = st.dictionaries(st.sampled_from(keys), st.sampled_from(_ODD_VALUES), max_size=3)
        pairs |= draw(changes)
        rows.append(line_text(kind, pairs))
    text = _HEAD + "\n".join(rows)
    if draw(st.booleans()):
        start = draw(st.integers(0, len(text)))
        inserted = draw(st.text("()[]@,=-.\"' \n019ax\u0663", max_size=3))
        text = text[:start] + inserted + text[start + draw(st.integers(0, 8)) :]
    return text


@given(st.lists(altered_xconfigs(), min_size=5, max_size=5))
def test_altered_xconfigs_never_give_a_traceback(texts):
    for text in texts:
        try:
            expansion = expanded(text)
        except InputError as error:
            where = error.where
        else:
            where = "net.xconfig:"
            written = lines_of(expansion.text())
            assert [line.values for line in written] == [line.values for line in expansion.lines]
        assert where.startswith("net.xconfig:")


def test_expand_writes_a_config_that_gives_the_same_network(tmp_path):
    (tmp_path / "a.xconfig").write_text(
        "input name=input dim=8\n"
        "idct-layer name=idct dim=8 affine-transform-file=somewhere/idct.mat\n"
        "relu-layer name=a dim=5 input=Append(-1,0)\n"
        "output-layer name=output dim=$num_targets\n"
    )
    run_ok("expand", tmp_path / "a.xconfig", tmp_path / "out", "--set=num_targets=3")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "final.config",
        "idct.mat",
    ]
    direct = run_ok("init", "--binary=false", "--set=num_targets=3", tmp_path / "a.xconfig", "-")
    assert run_ok("init", "--binary=false", tmp_path / "out/final.config", "-").out == direct.out


def test_an_xconfig_goes_on_top_of_a_model_and_is_described_without_its_lda(tmp_path):
    (tmp_path / "a.xconfig").write_text(
        "fixed-affine-layer name=lda input=relu2 dim=4\noutput-layer name=output dim=3\n"
    )
    sources = FIXTURES / "v1/work/model/final.mdl", tmp_path / "a.xconfig"
    net = read_network(sources, {}, allocate=False)
    assert (net.components["lda"].input_dim, net.graph.dims["lda"]) == (16, 4)
    assert "a.xconfig:1: " in refused("init", *sources, tmp_path / "b.raw")

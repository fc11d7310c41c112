"""Reading configs: what is accepted, and the place and wording of each mistake."""

import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild import InputError
from nnetbuild.config.lines import parse_line
from tests.support.commands import refused, run_ok
from tests.support.files import write_matrix
from tests.support.networks import TOY_CONFIG, layer, network, wrapped
from tests.support.paths import DEMO

CLEAN = TOY_CONFIG.replace("$feat_dim", "8").replace("$num_targets", "5")


def test_config_cases(shared):
    folder = shared / "config-cases"
    clean = run_ok("init", "--binary=false", folder / "clean.config", "-").out
    with (folder / "cases.tsv").open() as file:
        cases = list(csv.DictReader(file, delimiter="\t"))
    assert len(cases) == len(list(folder.glob("*.config")))
    for case in cases:
        path = folder / case["file"]
        if case["should"] == "accept":
            text = run_ok("init", "--binary=false", path, "-").out
            assert sorted(text.splitlines()) == sorted(clean.splitlines()), path
            continue
        message = refused("info", path)
        lines = [""] if case["line"] == "-" else [f":{n}" for n in case["line"].split(",")]
        assert message.startswith(tuple(f"{path}{line}: " for line in lines)), message
        assert case["word"] == "-" or case["word"] in message.removeprefix(str(path)).lower()
        assert "typo" not in path.name or "did you mean" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings(encoding, newline, tmp_path):
    (tmp_path / "a.config").write_text(CLEAN)
    (tmp_path / "b.config").write_text(CLEAN.replace(" ", "\u00a0\t"), encoding, newline=newline)
    first, second = (run_ok("init", "--binary=false", tmp_path / f"{n}.config", "-") for n in "ab")
    assert first == second


def test_values_end_before_the_next_option():
    line = parse_line("k a=Append(x, y)  b='p=q r' c = 3 d= e=\"it's\"", None)
    assert line.values == {"a": "Append(x, y)", "b": "p=q r", "c": "3", "d": "", "e": "it's"}


def test_the_first_of_a_repeated_option_wins(caplog):
    options = "input-dim=2 output-dim=2 max-change=1 max-change=2 output-dim=2"
    net = network(wrapped(2, layer("c", "Affine", options, "input"), "c"))
    assert net.components["c"].options.max_change == 1
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("body", "last", "message"),
    [
        ("", "Offset(" * 50_000 + "input" + ", 1)" * 50_000, "limit of 100"),
        ("", "Const(1, 2000000000)", "limit of 10,000,000"),
        ("", "Offset(input, 2000000000)", "limit of 10,000"),
        ("", "Offset(Offset(input, 9000), 9000)", "limit of 10,000"),
        (
            layer("c", "Affine", "input-dim=9999999 output-dim=9999999", "input"),
            "c",
            "2,000,000,000",
        ),
        ("", "Sum(input, Const(1, 3))", "input has 2, Const has 3"),
        ("", "Sum(Append(input, input), input)", "same number of parts"),
        ("", "input input", "Append"),
        ("", "Round(Switch(input, input, input), 500)", "limit of 1,000"),
        ("", "Failover(input)", "two arguments"),
        ("component name=c type=TanhComponent dim=2\n", "c", "needs a component-node"),
        ("dim-range-node name=r input-node=input dim-offset=1 dim=2\n", "r", "past the end"),
        (layer("c", "FixedAffine", "matrix=nowhere.mat", "input"), "c", "nowhere.mat"),
        (layer("c", "FixedAffine", "matrix='echo [ 1 2 3 ] |'", "input"), "c", "never run"),
        (layer("c", "Tanh", "dim=2 self-repair-upper-threshold=1", "input"), "c", "ReLUs only"),
        (layer("c", "BatchNorm", "dim=2 block-dim=3", "input"), "c", "must divide"),
        ("relu-batchnorm-layer name=a dim=3\n", "a", "xconfig"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes(body, last, message):
    with pytest.raises(InputError, match=rf"net\.config:\d+: .*{re.escape(message)}"):
        network(wrapped(2, body, last))


@pytest.mark.parametrize(
    ("option", "message"),
    [("upscale-y-dim=2", "upscale-y-dim"), ("filt-x-stride=1", "another name")],
)
def test_convolution_mistakes(option, message):
    with pytest.raises(InputError, match=message):
        network(CLEAN.replace("num-filters=3", f"num-filters=3 {option}"))


@pytest.mark.parametrize("name", ["training", "forward", "keys", "_modules", "a."])
def test_any_valid_name_works(name):
    net = network(wrapped(1, layer(name, "Tanh", "dim=1", "input"), name)).eval()
    assert list(net.components) == [name]
    assert not net.components[name].training


def test_a_config_is_never_replaced_by_a_model(tmp_path):
    for name in ("a.config", "b.conf"):
        (tmp_path / name).write_text(CLEAN)
    for command in ("init", "copy"):
        assert "overwritten" in refused(command, tmp_path / "a.config", tmp_path / "b.conf")


def test_a_very_deep_network_builds():
    body = "".join(
        layer(f"n{i + 1}", "NoOp", "dim=1", f"n{i}" if i else "input") for i in range(2000)
    )
    assert network(wrapped(1, body, "n2000")).outputs == {"output": 1}


def test_files_are_found_here_and_then_beside_the_config(tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    config = tmp_path / "conf/net.config"
    config.write_text(wrapped(1, layer("c", "FixedScale", "scales=s.vec", "input"), "c"))
    monkeypatch.chdir(tmp_path)
    for folder, value in ((config.parent, 2.0), (tmp_path, 3.0)):
        write_matrix(folder / "s.vec", [value])
        assert nnetbuild.load(config).components["c"].factors.tolist() == [value]


def test_info_shows_shapes_and_context():
    text = run_ok("info", DEMO / "net.config", "--set", "num_targets=62").out
    row = next(line for line in text.splitlines() if line.startswith("conv "))
    assert row.split()[2:9] == ["240", "x=1", "y=10", "z=2", "filters=12", "-3..3", "444"]
    assert "left-context: 12\n" in text


@given(st.data())
def test_altered_configs_load_or_are_refused(data):
    start = data.draw(st.integers(0, len(CLEAN)))
    end = data.draw(st.integers(start, start + 12))
    text = CLEAN[:start] + data.draw(st.text("=(),'\"$#-. \n09x\0é", max_size=3)) + CLEAN[end:]
    try:
        outcome = "loads" if network(text).outputs else ""
    except InputError as error:
        outcome = "refused" if "net.config" in error.where else ""
    assert outcome

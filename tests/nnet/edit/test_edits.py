"""The directives of `copy --edits`, against Kaldi's."""

import pytest

import nnetbuild
from nnetbuild.nnet.edit.directives import matching
from nnetbuild.nnet.files.sources import read_network
from tests.support.commands import refused, run_ok
from tests.support.networks import layer, wrapped
from tests.support.paths import FIXTURES

TWO_HEADS = wrapped(
    4,
    "input-node name=spare dim=2\n"
    "input-node name=t dim=3\n"
    + layer(
        "a.affine",
        "NaturalGradientAffine",
        "input-dim=11 output-dim=6 learning-rate-factor=0.5",
        "Append(Offset(input, -1), input, ReplaceIndex(t, t, 0))",
    )
    + layer("a.dropout", "Dropout", "dim=6 dropout-proportion=0.5", "a.affine")
    + "dim-range-node name=part input-node=a.dropout dim-offset=1 dim=3\n"
    + layer("b.affine", "Affine", "input-dim=3 output-dim=5", "part")
    + layer("xent.affine", "Affine", "input-dim=6 output-dim=5", "a.dropout")
    + "output-node name=output-xent input=xent.affine\n",
    "b.affine",
)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "net.config").write_text(TWO_HEADS)
    run_ok("init", tmp_path / "net.config", tmp_path / "0.raw")
    return tmp_path / "0.raw"


@pytest.mark.parametrize(
    "options",
    [
        ["--edits=rename-node old-name=a.dropout new-name=d; rename-node old-name=t new-name=iv"],
        ["--edits=remove-output-nodes name=*-xent"],
        ["--edits=remove-output-nodes name=*-xent;remove-orphan-nodes"],
        ["--edits=remove-output-nodes name=*-xent;remove-orphan-nodes;remove-orphan-components"],
        ["--edits=remove-orphans remove-orphan-inputs=true"],
        [
            "--edits=remove-output-nodes name=output;"
            "rename-node old-name=output-xent new-name=output;remove-orphans"
        ],
        ["--edits=set-learning-rate name=a* learning-rate=0.25"],
        ["--edits=set-learning-rate-factor name=*.affine learning-rate-factor=0"],
        ["--edits=set-dropout-proportion proportion=0.125"],
        ["--edits=convert-to-fixed-affine name=a.*;convert-to-fixed-affine name=b.affine"],
        ["--edits=set-learning-rate-factor learning-rate-factor=3", "--learning-rate=0.5"],
        ["--edits=rename-node old-name=p new-name=q", "--edits-config=edits", "--nnet-config=top"],
    ],
)
def test_edits_do_what_kaldis_do(options, model, kaldi, monkeypatch):
    monkeypatch.chdir(model.parent)
    model.with_name("edits").write_text("# A comment.\nrename-node old-name=relu new-name=p\n")
    top = layer("relu", "RectifiedLinear", "dim=5", "b.affine")
    model.with_name("top").write_text(f"{top}output-node name=extra input=relu\n")
    kaldi("nnet3-copy", *options, model, "expected.raw")
    run_ok("copy", *options, model, "actual.raw")
    actual = kaldi("nnet3-copy", "--binary=false", "actual.raw", "-")
    assert actual == kaldi("nnet3-copy", "--binary=false", "expected.raw", "-")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("remove-orphans;apply-svd name=*", "--edits:2: apply-svd: add bottleneck-dim= or energy"),
        ("apply-svd name=* energy-threshold=90", "above the limit"),
        ("rename-node old-name=t new-name=a.affine_b;apply-svd name=a* bottleneck-dim=2", "alread"),
        ("reduce-rank name=* rank=0", "at least 1"),
        ("remove-orphan", "did you mean 'remove-orphans'"),
        ("remove-orphans name=a", "unknown option 'name'"),
        ("rename-node old-name=prat new-name=b", "did you mean 'part'"),
        ("rename-node old-name=part new-name=input", "already"),
        ("rename-node old-name=part new-name=1", "not a valid name"),
        ("remove-output-nodes name=*", "one must remain"),
        ("set-learning-rate", "missing option learning-rate="),
        ("set-dropout-proportion proportion=2", "above the limit"),
    ],
)
def test_mistaken_edits_are_refused(edits, message, model):
    assert message in refused("copy", model, model.with_name("out"), "--edits", edits)
    assert not model.with_name("out").exists()


def test_a_pattern_that_matches_nothing_warns(model):
    edits = "--edits=set-dropout-proportion name=a.affine proportion=0"
    assert "matches no dropout" in run_ok("copy", model, model.with_name("out"), edits).err


def test_only_a_star_is_special_in_a_pattern():
    names = ["a.b", "axb", "ab", "aba", "a"]
    assert matching("a.b", names) == ["a.b"]
    assert matching("a*b", names) == ["a.b", "axb", "ab"]
    assert matching("a*a", names) == matching("*b*a*", names) == ["aba"]


def test_the_transition_model_stays_while_the_output_fits(tmp_path):
    source = FIXTURES / "v1/work/model/final.mdl"
    out = tmp_path / "out"
    run_ok("copy", source, out, "--edits=set-dropout-proportion proportion=0")
    net = nnetbuild.load(out)
    assert net.transitions
    assert net.priors is not None
    assert net.provenance == {"epoch": 2, "step": 12}
    log = run_ok("copy", source, out, "--edits=rename-node old-name=output new-name=old").err
    assert "priors are dropped" in log


def test_missing_files_are_identities_only_on_request(tmp_path):
    path = tmp_path / "net.config"
    body = layer("scale", "FixedScale", "scales=no.vec", "lda")
    body += layer("lda", "FixedAffine", "matrix=no.mat", "Append(input, Const(1, 2), input)")
    path.write_text(wrapped(3, body, "scale"))
    assert "no.vec" in refused("init", path, tmp_path / "out")
    assert read_network([path], {}, allocate=False, allow_missing=True).outputs == {"output": 8}
    net = read_network([path], {}, allow_missing=True)
    features = net.components["scale"].factors.new_tensor([[[2, 3, 4]]])
    assert net(features).flatten().tolist() == [2, 3, 4, 1, 1, 2, 3, 4]

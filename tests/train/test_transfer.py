"""Training beyond the plain case: estimated files, i-vectors, schedules, and trained models."""

import json
import shutil

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.errors import InputError
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_entry, read_table
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.edit.output_layer import with_new_output
from nnetbuild.train.dropout_schedule import parse_schedule
from tests.support.commands import refused, run_ok
from tests.support.files import json_lines, write_matrices
from tests.support.networks import TOY_CONFIG, layer, network, splice, wrapped
from tests.support.paths import FIXTURES
from tests.support.toy_task import ToyTask

SPLICED = splice("input", [-1, 0, 1])
WITH_IVECTOR = "Append(input, ReplaceIndex(ivector, t, 0))"


def lda_config(source=SPLICED, dim=24):
    return wrapped(
        8,
        ("input-node name=ivector dim=3\n" if "ivector" in source else "")
        + layer("lda", "FixedAffine", "matrix=configs/lda.mat", source)
        + layer("final", "Affine", f"input-dim={dim} output-dim=$num_targets", "lda")
        + layer("scale", "FixedScale", "scales=prior_scale.vec", "final")
        + layer("logprob", "LogSoftmax", "dim=$num_targets", "scale"),
        "logprob",
    )


def trained(task, *options, directory=None):
    run_ok(*task.command("--epochs=1", *options, directory=directory))
    return nnetbuild.load((directory or task.dir) / "final.mdl")


def assert_resumes_exactly(task, *options):
    command = task.command("--epochs=2", *options)
    run_ok(*command)
    expected = (task.dir / "final.mdl").read_bytes()
    (task.dir / "final.mdl").unlink()
    (task.dir / "checkpoints/last").resolve().unlink()
    log = run_ok(*command).err
    assert "resuming from epoch 1" in log
    assert "changes from" not in log
    assert (task.dir / "final.mdl").read_bytes() == expected


def write_ivectors(task, folder, period=10):
    random = np.random.default_rng(1)
    table = {k: random.normal(size=(-(-len(v) // period), 3)) for k, v in task.features.items()}
    write_matrices(folder / "ivector_online.ark", table)
    (folder / "ivector_period").write_text(f"{period}\n")
    (folder / "final.ie.id").write_text("one\n")
    return f"--online-ivector-dir={folder}"


@pytest.mark.parametrize("size", [1, 0.02])  # Small features meet the ceiling on the gain.
def test_the_lda_matrix_is_kaldis(size, task, kaldi, tmp_path):
    task.features = {key: value * size + 1 for key, value in task.features.items()}
    task.write()
    task.net.write_text(lda_config())
    model = trained(task, "--held-out-fraction=0", "--norm-means=false")
    ours = read_entry(str(task.dir / "lda.mat"))
    np.testing.assert_array_equal(model.components["lda"].weight, ours[:, :-1])

    (tmp_path / "init.config").write_text(wrapped(8, "", SPLICED))
    pdfs = {key: task.transitions.pdf_of[labels] for key, labels in task.labels.items()}
    write_matrices(tmp_path / "pdfs.ark", pdfs, Writer.integers)
    for command in (
        "nnet3-init init.config init.raw",
        "ali-to-post ark:pdfs.ark ark:post",
        "nnet3-get-egs --num-pdfs=8 --left-context=1 --right-context=1 --num-frames=1 "
        "--compress=false ark:data/feats.ark ark:post ark:egs",
        "nnet3-acc-lda-stats init.raw ark:egs acc",
        "nnet-get-feature-transform theirs.mat acc",
    ):
        kaldi(*command.split(), cwd=tmp_path)
    theirs = read_entry(str(tmp_path / "theirs.mat"))
    # Each row's sign is free, and so is a rotation of the rows that tell no classes apart.
    np.testing.assert_allclose(np.abs(ours[:7]), np.abs(theirs[:7]), atol=2e-3, rtol=2e-3)
    np.testing.assert_allclose(ours.T @ ours, theirs.T @ theirs, atol=2e-3, rtol=2e-3)


def test_the_prior_scale_favours_rare_pdfs(task):
    task.net.write_text(lda_config())
    factors = trained(task).components["scale"].factors
    counts = np.bincount(task.transitions.pdf_of[np.concatenate(list(task.labels.values()))])
    expected = (counts + counts.mean() / 100) ** -0.25
    np.testing.assert_allclose(factors, expected / expected.mean(), rtol=1e-6)
    stored = read_entry(str(task.dir / "prior_scale.vec"), Reader.vector)
    np.testing.assert_array_equal(stored, factors)


def test_other_missing_scales_are_refused(task):
    task.net.write_text(
        lda_config().replace("FixedAffineComponent matrix", "FixedScaleComponent scales")
    )
    assert "net.config:2: component 'lda': the scales file" in refused(*task.command())


def test_estimated_files_and_ivectors_resume_exactly(task, tmp_path):
    task.net.write_text(lda_config(WITH_IVECTOR, 11))
    option = write_ivectors(task, tmp_path / "ivectors")
    assert_resumes_exactly(task, option)
    write_ivectors(task, tmp_path / "ivectors", period=5)
    assert "different data" in refused(*task.command("--epochs=2", option))


def test_mistaken_ivectors_are_refused(task, tmp_path):
    option = write_ivectors(task, tmp_path / "ivectors")
    assert "no input 'ivector'" in refused(*task.command(option))
    task.net.write_text(lda_config(WITH_IVECTOR, 11))
    assert "takes i-vectors" in refused(*task.command())
    assert "only one of" in refused(*task.command(option, "--ivectors=ark:x"))
    (tmp_path / "ivectors/ivector_period").write_text("1\n")
    assert "do not cover" in refused(*task.command(option))
    for table, message in (
        ({"all": np.ones(4)}, "of dimension 4, but the network takes 3"),
        ({"u000": np.ones(3)}, "no i-vector for 'u001' or 'all'"),
        ({"all": np.full(3, np.nan)}, "NaN"),
    ):
        write_matrices(tmp_path / "fixed.ark", table, Writer.vector)
        assert message in refused(*task.command(f"--ivectors=scp:{tmp_path}/fixed.scp"))


def test_a_recipe_with_ivectors_lda_and_subsampling(tmp_path):
    root = shutil.copytree(FIXTURES / "v1", tmp_path / "v1", ignore=shutil.ignore_patterns("work"))
    task = ToyTask(root)
    task.labels = {key: labels[::3] for key, labels in task.labels.items()}
    task.write()
    (task.data / "text").unlink()
    task.net.write_text(lda_config(WITH_IVECTOR, 11))
    assert "align these features" in refused(*task.command(write_ivectors(task, root / "iv")))
    (task.ali / "frame_subsampling_factor").write_text("3\n")
    write_matrices(root / "fixed.ark", {"all": np.ones(3)}, Writer.vector)
    with (root / "recipe.yaml").open("a") as file:
        file.write("train_ivectors: {online_ivector_dir: iv}\n")
        file.write("test_ivectors: {ivectors: 'ark:fixed.ark'}\n")
    command = "run", root / "recipe.yaml", "--dir", root / "work"
    run_ok(*command)
    assert (root / "work/model/frame_subsampling_factor").read_text() == "3\n"
    assert len((root / "work/decode/text").read_text().splitlines()) == 40
    assert json_lines(root / "work/train/log.jsonl")[-1]["accuracy"] > 0.5
    write_matrices(root / "fixed.ark", {"all": np.zeros(3)}, Writer.vector)
    log = run_ok(*command).err
    assert "(train): unchanged" in log
    assert "(decode): unchanged" not in log

    paths = f"--model={root}/work/model/final.mdl", f"--graph={root}/graph", f"--data={task.data}"
    decode = "decode", *paths, f"--dir={root}/out"
    assert "takes i-vectors" in refused(*decode)
    (root / "iv/final.ie.id").write_text("another\n")
    assert "another extractor" in refused(*decode, f"--online-ivector-dir={root}/iv")


def test_alignment_with_ivectors_and_subsampling(task, tmp_path):
    (tmp_path / "lexicon.txt").write_text("A a\n")
    run_ok("lang", f"--lexicon={tmp_path}/lexicon.txt", f"--dir={tmp_path}/lang")
    (task.data / "text").write_text("".join(f"{key} A\n" for key in task.features))
    paths = f"--data={task.data}", f"--lang={tmp_path}/lang"
    run_ok("gmm", *paths, f"--dir={tmp_path}/gmm", "--iterations=1", "--threads=1")
    option = write_ivectors(task, tmp_path / "ivectors")
    gmm = "align", f"--model={tmp_path}/gmm/final.mdl", *paths, f"--dir={task.ali}", "--threads=1"
    assert "a GMM takes none" in refused(*gmm, option)
    run_ok(*gmm)
    task.net.write_text(lda_config(WITH_IVECTOR, 11))
    trained(task, option)

    (task.dir / "frame_subsampling_factor").write_text("2\n")
    again = "align", f"--model={task.dir}/final.mdl", *paths, f"--dir={task.ali}", "--threads=1"
    assert "takes i-vectors" in refused(*again)
    run_ok(*again, option)
    labels = dict(read_table(f"ark:{task.ali}/ali.1.gz", Reader.integers))
    assert all(len(value) == -(-len(task.features[key]) // 2) for key, value in labels.items())
    trained(task, option, directory=tmp_path / "halved")


def test_a_model_without_priors_is_decoded_at_scale_one(tmp_path):
    stored = FIXTURES / "v1"
    net = nnetbuild.load(stored / "work/model/final.mdl")
    net.priors = None
    nnetbuild.save(net, tmp_path / "final.mdl")
    paths = f"--model={tmp_path}/final.mdl", f"--graph={stored}/graph", f"--data={stored}/data"
    for options, scale in (((), 1), (("--acwt=0.5",), 0.5)):
        run_ok("decode", *paths, f"--dir={tmp_path}/out", *options)
        assert json.loads((tmp_path / "out/results.json").read_text())["acoustic_scale"] == scale


RECURRENT = wrapped(
    8,
    layer(
        "mix",
        "NaturalGradientAffine",
        "input-dim=32 output-dim=16 max-change=0.75",
        "Append(input, IfDefined(Offset(state, -1)), IfDefined(Offset(input, 2)))",
    )
    + layer("state", "Tanh", "dim=16", "mix")
    + layer("final", "Affine", "input-dim=16 output-dim=8", "state")
    + layer("logprob", "LogSoftmax", "dim=8", "final"),
    "logprob",
)


def test_training_with_extra_context(task, tmp_path):
    assert "changes nothing" in run_ok(*task.command("--epochs=1", "--chunk-left-context=3")).err
    task.net.write_text(RECURRENT)
    extra = "--chunk-left-context=5", "--chunk-right-context=2"
    nets = [trained(task, *o, directory=tmp_path / str(len(o))) for o in ((), extra)]
    assert not torch.equal(*(net.components["mix"].weight for net in nets))
    assert json_lines(tmp_path / "2/log.jsonl")[-1]["accuracy"] > 0.5


def test_extra_context_in_compute_is_kaldis(kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nnetbuild.save(network(RECURRENT), "net.raw")
    write_matrices(tmp_path / "in.ark", {"u": np.random.default_rng(0).normal(size=(20, 8))})
    arguments = "--extra-left-context=4", "--extra-right-context=1", "net.raw", "ark:in.ark"
    run_ok("compute", *arguments, "ark:ours.ark")
    kaldi("nnet3-compute", "--use-gpu=no", "--frames-per-chunk=20", *arguments, "ark:theirs.ark")
    ours, theirs = (dict(read_table(f"ark:{name}.ark"))["u"] for name in ("ours", "theirs"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_dropout_schedule_joins_its_points():
    (_, first), (pattern, second) = parse_schedule("0,0@0.20,0.5@0.50,0 lstm*=0.1,0.3,0.7@0.5,1")
    assert [first.at(t) for t in (0, 0.2, 0.35, 0.5, 0.75, 1)] == pytest.approx(
        [0, 0, 0.25, 0.5, 0.25, 0]
    )
    assert pattern == "lstm*"
    assert [second.at(t) for t in (0.25, 0.5, 1)] == pytest.approx([0.2, 0.7, 1])


@pytest.mark.parametrize("text", ["0.5", "0,2", "0,x", "0@0,1", "0,1@0.6,1@0.4,0", "0,1@2,0", "a="])
def test_a_mistaken_dropout_schedule_is_refused(text):
    with pytest.raises(InputError, match="dropout_schedule"):
        parse_schedule(text)


def test_training_follows_the_dropout_schedule(task):
    assert_resumes_exactly(task, "--dropout-schedule=1,1 drop*=0,0.5,0.25")
    files = [*sorted(task.dir.glob("checkpoints/epoch*")), task.dir / "final.mdl"]
    dropouts = [nnetbuild.load(file).components["dropout"] for file in files]
    assert [part.options.dropout_proportion for part in dropouts] == [0, 0.5, 0.25, 0.25]


def test_frozen_components_stay_as_they_are(task, tmp_path):
    before = trained(task, directory=tmp_path / "first")
    task.net = tmp_path / "first/final.mdl"
    assert "nothing to train" in refused(*task.command("--freeze=*"))
    assert_resumes_exactly(task, "--freeze=conv,norm,hid*")
    after = nnetbuild.load(task.dir / "final.mdl")
    for name, stays in (("conv", True), ("norm", True), ("hidden", True), ("final", False)):
        old, new = (net.components[name].state_dict() for net in (before, after))
        assert all(torch.allclose(old[key], new[key], atol=0, rtol=0) for key in old) == stays
    assert not after.components["norm"].options.test_mode
    log = run_ok(*task.command("--epochs=1", "--freeze=hiden", directory=tmp_path / "third")).err
    assert "matches no trained component; did you mean 'hidden'" in log


def test_the_output_layer_is_replaced_for_a_new_tree(task, tmp_path):
    before = trained(task, "--norm-vars", directory=tmp_path / "first")
    task.net = tmp_path / "first/final.mdl"
    topology = Topology.standard(speech=[2, 3], silence=[1])
    task.transitions = TransitionModel.monophone(topology, {1: 0, 2: 5, 3: 8})
    task.write()
    assert "--replace-output" in refused(*task.command())
    top = tmp_path / "top.config"
    top.write_text("".join(TOY_CONFIG.splitlines(keepends=True)[-5:]))
    for name, option in (("auto", "--replace-output"), ("config", f"--net={top}")):
        after = trained(task, option, "--freeze=conv,hidden", directory=tmp_path / name)
        assert after.outputs == {"output": 11}
        assert set(after.components) == set(before.components)
        assert torch.equal(after.components["hidden"].weight, before.components["hidden"].weight)
        assert "--norm-vars=true" in (tmp_path / name / "cmvn_opts").read_text()


def test_a_new_output_keeps_the_label_delay_and_drops_other_heads(tmp_path):
    body = layer("hidden", "Affine", "input-dim=8 output-dim=4", "input")
    body += layer("top", "Affine", "input-dim=4 output-dim=5", "Offset(hidden, -1)")
    body += layer("xent", "Affine", "input-dim=4 output-dim=5", "hidden")
    path = tmp_path / "chain.config"
    path.write_text(
        wrapped(8, f"{body}output-node name=output-xent input=xent\n", "Offset(top, 5)")
    )
    net = with_new_output(nnetbuild.load(path), 7)
    assert (net.outputs, net.right_context) == ({"output": 7}, 4)
    assert list(net.components) == ["hidden", "top", "output.log-softmax"]


def test_further_outputs_are_left_alone(task, tmp_path):
    side = layer("side", "Affine", "input-dim=16 output-dim=3", "relu2")
    task.net.write_text(f"{TOY_CONFIG}{side}output-node name=output-xent input=side\n")
    assert "only the output 'output' is trained" in run_ok(*task.command("--epochs=1")).err
    files = task.dir / "checkpoints/epoch000-step0000000.safetensors", task.dir / "final.mdl"
    assert torch.equal(*(nnetbuild.load(file).components["side"].weight for file in files))
    run_ok("compute", files[1], f"ark:{task.data}/feats.ark", f"ark:{tmp_path}/out.ark")
    assert dict(read_table(f"ark:{tmp_path}/out.ark"))["u000"].shape[1] == 8

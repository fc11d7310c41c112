"""Training with LF-MMI and CTC, and using each objective's checkpoints, on the demo corpus."""

import json
import math
import shutil
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.graph.characters import Alphabet
from nnetbuild.io.tables import read_table
from nnetbuild.train.checkpoints import read_checkpoint
from tests.support.commands import refused, run_ok
from tests.support.files import json_lines
from tests.support.kaldi import kaldi_decodes
from tests.support.paths import DEMO, ROOT

pytestmark = pytest.mark.xdist_group("sequences")

BODY = """
input name=input dim=$feat_dim
fixed-affine-layer name=lda input=Append(-2,-1,0,1,2) affine-transform-file=lda.mat
relu-batchnorm-layer name=tdnn1 dim=96
tdnnf-layer name=tdnnf2 dim=96 bottleneck-dim=32 time-stride=3
tdnnf-layer name=tdnnf3 dim=96 bottleneck-dim=32 time-stride=6
"""
CHAIN = f"""{BODY}
output-layer name=output dim=$num_targets include-log-softmax=false
output-layer name=output-xent input=tdnnf3 dim=$num_targets learning-rate-factor=5
"""
CTC = f"{BODY}output-layer name=output dim=$num_targets\n"
NETS = {"xent": CTC, "lfmmi": CHAIN, "ctc": CTC}


class Recipe(NamedTuple):
    net: str
    train: str
    more: str
    wer_bound: float


# The test speakers' voices differ from the training speakers', so it is the warp that decides the
# WER. Each bound is at least 1.4 times the worst that another seed and other rounding gave.
RECIPES = {
    "chain": Recipe(
        net=CHAIN,
        train="objective: lfmmi, epochs: 2, learning_rate: 0.015, frequency_warp: 3, "
        "chunk_width: 120",
        more="gmm: {iterations: 8, gaussians_per_pdf: 2}",
        wer_bound=9,
    ),
    "flat_start": Recipe(
        net=CHAIN,
        train="objective: lfmmi, epochs: 3, learning_rate: 0.015, frequency_warp: 3",
        more="flat_start: true",
        wer_bound=11,
    ),
    "ctc": Recipe(
        net=CTC,
        train="objective: ctc, epochs: 6, learning_rate: 0.02, frequency_warp: 2, "
        "frame_subsampling_factor: 3",
        more="",
        wer_bound=15,
    ),
}


@given(st.lists(st.text("abé字", min_size=1, max_size=4), max_size=4))
def test_spelling_round_trips(words):
    alphabet = Alphabet.of(["abé字"])
    frames = [frame for token in alphabet.encode(words) for frame in (token, token, 0)]
    assert alphabet.decode(frames) == words


def run_recipe(work, name):
    corpus = DEMO / "corpus"
    recipe = RECIPES[name]
    (work / "net.xconfig").write_text(recipe.net)
    (work / "recipe.yaml").write_text(
        f"net: net.xconfig\nthreads: 1\ndevice: cpu\nfeatures: {{num_mel_bins: 24}}\n"
        f"data: {{train: '{corpus}/train', test: '{corpus}/test', lexicon: '{corpus}/lexicon.txt', "
        f"lm: '{corpus}/lm.arpa'}}\n"
        f"train: {{minibatch_size: 8, {recipe.train}}}\n{recipe.more}"
    )
    run_ok("run", work / "recipe.yaml", "--dir", work)
    return work


def results_of(work):
    return json.loads((work / "results.json").read_text())


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return run_recipe(tmp_path_factory.mktemp("chain"), "chain")


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return run_recipe(tmp_path_factory.mktemp("ctc"), "ctc")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain", "ctc"])
def test_it_learns_and_kaldi_decodes_it_to_the_same_words(name, request, kaldi, tmp_path):
    work = request.getfixturevalue(name)
    results = results_of(work)
    assert results["wer"] < RECIPES[name].wer_bound
    assert results["interval"][0] < results["wer"] < results["interval"][1]
    assert results["acoustic_scale"] == 1
    assert (work / "gmm").exists() == (name == "chain") == ("greedy_wer" not in results)
    model = work / "model"
    data = tmp_path / "test"
    options = f"--fbank-config={model}/fbank.conf"
    run_ok("features", f"--data={DEMO}/corpus/test", f"--dir={data}", options)
    theirs = kaldi_decodes(kaldi, tmp_path, model / "final.mdl", model / "graph", data, 1, 3)
    assert theirs == read_transcripts(work / "decode/text")


@pytest.mark.slow
def test_a_flat_start_needs_no_gmm(tmp_path):
    results = results_of(run_recipe(tmp_path, "flat_start"))
    assert results["wer"] < RECIPES["flat_start"].wer_bound
    assert not {"gmm", "align", "tree"} & results["cpu_seconds"].keys()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A work directory with 40 utterances, ready for training. Tests must not change it."""
    work = tmp_path_factory.mktemp("small")
    (work / "net.xconfig").write_text(CHAIN)
    (work / "fbank.conf").write_text("--num-mel-bins=24\n")
    features = work / "features"
    options = f"--fbank-config={work}/fbank.conf"
    run_ok("features", f"--data={DEMO}/corpus/train", f"--dir={features}", options)
    lines = (features / "feats.scp").read_text().splitlines(keepends=True)
    (features / "feats.scp").write_text("".join(lines[::9]))
    run_ok("lang", f"--lexicon={DEMO}/corpus/lexicon.txt", f"--dir={work}/lang")
    common = [f"--data={features}", f"--lang={work}/lang", "--threads=1"]
    run_ok("gmm", *common, f"--dir={work}/gmm", "--iterations=4", "--gaussians-per-pdf=1")
    run_ok("align", *common, f"--model={work}/gmm/final.mdl", f"--dir={work}/ali")
    run_ok("tree", *common, f"--ali={work}/ali", f"--dir={work}/tree", "--topology=chain")
    return work


def train(work, directory, *options, data=None, net=None):
    paths = f"--net={net or work / 'net.xconfig'}", f"--data={data or work / 'features'}"
    return "train", *paths, f"--dir={directory}", "--threads=1", "--device=cpu", *options


def sources_for(objective, work):
    return {"xent": [f"--ali={work}/ali"], "lfmmi": [f"--lang={work}/lang"], "ctc": []}[objective]


@pytest.fixture(scope="module")
def briefly_trained(small, tmp_path_factory):
    """A model directory for each objective, after one epoch."""
    folders = {}
    for objective, config in NETS.items():
        folder = folders[objective] = tmp_path_factory.mktemp(objective)
        net = folder / "net.xconfig"
        net.write_text(config)
        options = [f"--objective={objective}", "--epochs=1", "--norm-vars"]
        run_ok(*train(small, folder, *options, *sources_for(objective, small), net=net))
    return folders


@pytest.fixture(scope="module")
def unfinished(briefly_trained, tmp_path_factory):
    """The same directories while training goes on: with checkpoints, and no final model."""
    root = tmp_path_factory.mktemp("unfinished")
    ignore = shutil.ignore_patterns("final.mdl")
    return {
        objective: shutil.copytree(folder, root / objective, symlinks=True, ignore=ignore)
        for objective, folder in briefly_trained.items()
    }


@pytest.fixture
def few(small, tmp_path):
    return shutil.copytree(small / "features", tmp_path / "data")


@pytest.mark.parametrize("objective", ["lfmmi", "ctc"])
def test_bad_utterances_are_named_counted_and_harmless(objective, small, few, tmp_path):
    keys = [key for key, _ in read_table(f"scp:{few}/feats.scp")]
    text = read_transcripts(few / "text")
    word = text[keys[5]][0]
    text |= {keys[0]: [word] * 100, keys[1]: [word, "ZÉBRA"], keys[2]: []}
    del text[keys[3]]
    (few / "text").write_text("".join(f"{k} {' '.join(words)}\n" for k, words in text.items()))
    net = tmp_path / "net.xconfig"
    net.write_text(NETS[objective])
    options = sources_for(objective, small)
    command = train(small, tmp_path, f"--objective={objective}", *options, data=few, net=net)
    log = run_ok(*command, "--epochs=1").err
    skipped = (tmp_path / "skipped.txt").read_text().splitlines()
    assert f"{3 if options else 2} of 40 utterances are left out" in log
    assert all(line in log for line in skipped)
    assert keys[0] in skipped[0]
    assert "too few for its transcript" in skipped[0]
    assert keys[3] in skipped[-1]
    assert not options or "'ZÉBRA' is not in the lexicon" in skipped[1]
    assert all(math.isfinite(line["objective"]) for line in json_lines(tmp_path / "log.jsonl"))


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("ali", marks=pytest.mark.slow),
        "tree",
        pytest.param(None, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_gives_the_same_model(source, small, tmp_path):
    options = ["--objective=lfmmi", "--epochs=2", "--minibatch-size=8", "--checkpoint-steps=3"]
    options += [f"--ali={small / source}"] if source else []
    options += [f"--lang={small}/lang"] if source != "tree" else []
    command = train(small, tmp_path, *options, "--time-mask=5")
    run_ok(*command)
    expected = (tmp_path / "final.mdl").read_bytes()
    for file in [tmp_path / "final.mdl", *sorted(tmp_path.glob("checkpoints/epoch*"))[-2:]]:
        file.unlink()
    assert "resuming from epoch 1" in run_ok(*command).err
    assert (tmp_path / "final.mdl").read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["lfmmi", "ctc"])
def test_two_workers_equal_one_with_twice_the_utterances(objective, small, tmp_path):
    net = tmp_path / "net.xconfig"
    input_and_lda = "".join(BODY.splitlines(keepends=True)[:3])
    net.write_text(
        f"{input_and_lda}relu-layer name=hidden dim=32 self-repair-scale=0\n"
        "output-layer name=output dim=$num_targets\n"
    )
    options = [f"--objective={objective}", "--epochs=1", "--natural-gradient=false"]
    options += ["--time-mask=9", *sources_for(objective, small)]
    run_ok(*train(small, tmp_path / "alone", *options, "--minibatch-size=8", net=net))
    run_ok(*train(small, tmp_path / "pair", *options, "--minibatch-size=4", "--nj=2", net=net))
    alone, pair = (nnetbuild.load(tmp_path / name / "final.mdl") for name in ("alone", "pair"))
    torch.testing.assert_close(pair.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_tree_is_made_to_fit_a_fixed_output(small, tmp_path):
    net = tmp_path / "fixed.xconfig"
    net.write_text(CHAIN.replace("$num_targets", "50"))
    options = "--objective=lfmmi", f"--lang={small}/lang", "--epochs=1"
    run_ok(*train(small, tmp_path, *options, net=net))
    assert nnetbuild.load(tmp_path / "final.mdl").transitions.num_pdfs == 50


@pytest.mark.parametrize(("old", "new"), [("lfmmi", "ctc"), ("ctc", "lfmmi")])
def test_models_change_their_objective_with_a_new_output(
    old, new, small, briefly_trained, tmp_path
):
    options = [f"--objective={new}", "--epochs=1", *sources_for(new, small)]
    command = train(small, tmp_path, *options, net=briefly_trained[old] / "final.mdl")
    assert "--replace-output" in refused(*command)
    run_ok(*command, "--replace-output")
    assert (tmp_path / "tokens.txt").exists() == (new == "ctc")


@pytest.mark.slow
def test_a_ctc_model_is_fine_tuned_with_its_tokens_and_decoded_greedily(ctc, few, tmp_path):
    run_ok(*train(ctc, tmp_path, "--epochs=1", data=few, net=ctc / "model/final.mdl"))
    assert (tmp_path / "tokens.txt").read_text() == (ctc / "model/tokens.txt").read_text()
    command = "decode", f"--model={tmp_path}/final.mdl", f"--data={few}", f"--dir={tmp_path}/out"
    assert float(run_ok(*command).out.split()[1]) < 50
    assert "does not apply to greedy" in refused(*command, "--beam=10")


@pytest.mark.parametrize("objective", NETS)
def test_a_checkpoint_is_fine_tuned_like_a_model(objective, small, unfinished, tmp_path):
    source = unfinished[objective]
    checkpoint = source / "checkpoints/last"
    options = ["--epochs=1", *sources_for(objective, small)]
    log = run_ok(*train(small, tmp_path, *options, net=checkpoint)).err
    assert read_checkpoint(tmp_path / "checkpoints/last").settings["objective"] == objective
    assert ("den.fst" in log) == (objective == "lfmmi")
    for name in ("cmvn_opts", "frame_subsampling_factor", "tree", "tokens.txt", "den.fst"):
        assert (tmp_path / name).exists() == (source / name).exists()
        if (source / name).exists():
            assert (tmp_path / name).read_bytes() == (source / name).read_bytes()
    first = nnetbuild.load(tmp_path / "checkpoints/epoch000-step0000000.safetensors")
    torch.testing.assert_close(first.state_dict(), nnetbuild.load(checkpoint).state_dict())


@pytest.mark.parametrize("objective", NETS)
def test_commands_take_a_checkpoint_as_its_model(objective, small, unfinished, tmp_path):
    checkpoint = unfinished[objective] / "checkpoints/best"
    model = tmp_path / "copy.mdl"
    run_ok("copy", checkpoint, model)
    run_ok("init", checkpoint, tmp_path / "init.mdl")
    nnetbuild.save(nnetbuild.load(checkpoint), tmp_path / "loaded.mdl")
    assert (tmp_path / "init.mdl").read_bytes() == model.read_bytes()
    assert (tmp_path / "loaded.mdl").read_bytes() == model.read_bytes()
    assert nnetbuild.load(model).transitions is not None

    facts = json.loads(run_ok("info", checkpoint, "--json").out)
    assert json.loads(run_ok("info", model, "--json").out).items() <= facts.items()

    features = f"scp:{small}/features/feats.scp"
    run_ok("compute", "--threads=1", checkpoint, features, f"ark:{tmp_path}/checkpoint.ark")
    run_ok("compute", "--threads=1", model, features, f"ark:{tmp_path}/model.ark")
    assert (tmp_path / "checkpoint.ark").read_bytes() == (tmp_path / "model.ark").read_bytes()


def test_a_checkpoint_is_exported_like_a_model(unfinished, tmp_path):
    checkpoint = unfinished["lfmmi"] / "checkpoints/last"
    log = run_ok("export", checkpoint, tmp_path / "checkpoint.onnx").err
    assert "use --frame-subsampling-factor 3" in log
    run_ok("copy", checkpoint, tmp_path / "copy.mdl")
    run_ok("export", tmp_path / "copy.mdl", tmp_path / "model.onnx")
    assert (tmp_path / "checkpoint.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_chain_graphs_are_loaded_from_a_checkpoint(small, briefly_trained, unfinished, tmp_path):
    sources = {
        "model": briefly_trained["lfmmi"],
        "checkpoint": unfinished["lfmmi"] / "checkpoints/last",
    }
    for name, source in sources.items():
        nnetbuild.ChainGraphs.load(source, small / "lang").save(tmp_path / name)
    for name in ("tree", "den.fst", "0.trans_mdl"):
        expected = (tmp_path / "model" / name).read_bytes()
        assert (tmp_path / "checkpoint" / name).read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --ali for cross-entropy"),
        ("--objective=lfmmi", "needs --lang"),
        ("--objective=lfmmi --ali=ALI", "needs --lang"),
        ("--objective=ctc --ali=ALI", "takes no alignments"),
        ("--objective=ctc --lang=LANG", "LF-MMI only"),
        ("--objective=ctc --chunk-width=100", "chunk_width does not apply"),
        ("--objective=ctc", "LogSoftmaxComponent"),
        ("--ali=ALI --xent-regularize=0.2", "xent_regularize does not apply"),
        ("--ali=ALI --frame-subsampling-factor=3", "here is 1, not 3"),
        ("--objective=lfmmi --lang=LANG --left-tolerance=1", "needs numerators from alignments"),
        ("--objective=lfmmi --lang=LANG --frame-subsampling-factor=90", "cannot be trained on"),
    ],
)
def test_mistakes(options, message, small, tmp_path):
    flags = [
        flag.replace("ALI", f"{small}/ali").replace("LANG", f"{small}/lang")
        for flag in options.split()
    ]
    assert message in refused(*train(small, tmp_path, *flags))


def test_deepspeech2_clips_its_relus_and_looks_both_ways():
    net = nnetbuild.load(
        ROOT / "conf/an4/deepspeech2.xconfig", variables={"num_targets": 28}
    ).eval()
    seen = {}
    features = (100 * torch.randn(1, 100, 40)).requires_grad_()
    net.run({"input": features}, stride=3, observe=lambda node, y: seen.update({node.name: y}))
    for n in (1, 2):
        torch.testing.assert_close(seen[f"clipped{n}"], seen[f"conv{n}.batchnorm"].clamp(0, 20))
    seen["both2"][15].sum().backward()
    assert features.grad[0, :30].any()
    assert features.grad[0, 70:].any()

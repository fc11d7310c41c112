"""Training with LF-MMI and CTC, on the demo corpus."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnetbuild
from nnetbuild.data.batches import NO_LABEL, Division
from nnetbuild.data.buckets import Bucketer
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.data.masking import Masking
from nnetbuild.graph.characters import Alphabet
from nnetbuild.io.tables import read_table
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
LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=12)


def counting_bucketer(lengths, width, batch_size=3, **options):
    starts = np.cumsum([0, *lengths])

    def load(index):
        numbers = np.arange(starts[index], starts[index + 1])
        return numbers.repeat(3)[:, None].astype(np.float32), numbers

    def target(index):
        return load(index)[1]

    return Bucketer(
        lengths, load, width, 1, (3, 0), batch_size, target=target, subsampling=3, **options
    )


@given(LENGTHS, st.integers(0, 20), st.integers(1, 5))
def test_an_epoch_holds_every_frame_once(lengths, width, batch_size):
    bucketer = counting_bucketer(lengths, width, batch_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnetbuild.data.batches.BUFFER_FRAMES", 200)
        batches = list(bucketer.epoch(0, 0))
    assert len(batches) == -(-bucketer.chunks_per_epoch // batch_size)
    assert sum(batch.frames for batch in batches) == 3 * sum(lengths)
    seen = []
    for batch in batches:
        for features, labels, (target, start, length) in zip(*batch[:2], batch.spans, strict=True):
            assert length <= (width or length)
            assert labels[labels != NO_LABEL].tolist() == target[start : start + length].tolist()
            assert set(labels[:length] - features[3::3, 0][:length]) <= {0, 1}
            seen += labels[:length].tolist()
    assert sorted(seen) == list(range(sum(lengths)))


@given(LENGTHS, st.integers(0, 4))
def test_skipping_buckets_changes_no_later_one(lengths, skip):
    bucketer = counting_bucketer(lengths, 0, masking=Masking(1, 3, 2, 0.5))
    later = [step.batches[0] for step in bucketer.steps(1, 2, 3 * skip, Division(3))]
    np.testing.assert_equal(later, list(bucketer.epoch(1, 2))[skip:])


def test_buckets_waste_little_and_may_start_with_the_shortest():
    lengths = np.random.default_rng(0).integers(20, 400, 800).tolist()
    bucketer = counting_bucketer(lengths, 0, 16, shortest_first=True)
    first, second = ([batch.labels.size for batch in bucketer.epoch(0, n)] for n in (0, 1))
    assert all((b.labels != NO_LABEL).all() for b in bucketer.for_statistics().epoch(0, 1))
    assert sum(second) < 1.2 * sum(lengths)
    assert np.corrcoef(range(50), first)[0, 1] > 0.95 > 0.5 > np.corrcoef(range(50), second)[0, 1]


def test_a_warp_moves_filters_by_no_more_than_its_limit():
    ramps = np.tile(np.arange(20, dtype=np.float32), (50, 2, 1))
    Masking(warp=1.5).apply(ramps, np.random.default_rng(0), 50, slice(None))
    assert 1 < abs(ramps - np.arange(20)).max() <= 1.5


@given(st.lists(st.text("abé字", min_size=1, max_size=4), max_size=4))
def test_spelling_round_trips(words):
    alphabet = Alphabet.of(["abé字"])
    frames = [frame for token in alphabet.encode(words) for frame in (token, token, 0)]
    assert alphabet.decode(frames) == words


def run_recipe(work, net, train, more=""):
    corpus = DEMO / "corpus"
    (work / "net.xconfig").write_text(net)
    (work / "recipe.yaml").write_text(
        f"net: net.xconfig\nthreads: 1\ndevice: cpu\nfeatures: {{num_mel_bins: 24}}\n"
        f"data: {{train: '{corpus}/train', test: '{corpus}/test', lexicon: '{corpus}/lexicon.txt', "
        f"lm: '{corpus}/lm.arpa'}}\n"
        f"train: {{minibatch_size: 8, frequency_warp: 1, {train}}}\n{more}"
    )
    run_ok("run", work / "recipe.yaml", "--dir", work)
    return json.loads((work / "results.json").read_text())


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    work = tmp_path_factory.mktemp("chain")
    gmm = "gmm: {iterations: 8, gaussians_per_pdf: 2}"
    run_recipe(work, CHAIN, "objective: lfmmi, epochs: 3, chunk_width: 120", gmm)
    return work


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    work = tmp_path_factory.mktemp("ctc")
    rate = "learning_rate: 0.02"  # At the default, the seed decides whether it learns in time.
    run_recipe(work, CTC, f"objective: ctc, epochs: 8, frame_subsampling_factor: 3, {rate}")
    return work


@pytest.mark.parametrize("name", ["chain", "ctc"])
def test_it_learns_and_kaldi_decodes_it_to_the_same_words(name, request, kaldi, tmp_path):
    work = request.getfixturevalue(name)
    results, model = json.loads((work / "results.json").read_text()), work / "model"
    assert results["wer"] < 20
    assert results["interval"][0] < results["wer"] < results["interval"][1]
    assert results["acoustic_scale"] == 1
    assert (work / "gmm").exists() == (name == "chain") == ("greedy_wer" not in results)
    data = tmp_path / "test"
    run_ok(
        "features",
        "--data",
        DEMO / "corpus/test",
        "--dir",
        data,
        "--fbank-config",
        model / "fbank.conf",
    )
    theirs = kaldi_decodes(kaldi, tmp_path, model / "final.mdl", model / "graph", data, 1, 3)
    assert theirs == read_transcripts(work / "decode/text")


def test_a_flat_start_needs_no_gmm(tmp_path):
    results = run_recipe(tmp_path, CHAIN, "objective: lfmmi, epochs: 5", "flat_start: true")
    assert results["wer"] < 25
    assert not {"gmm", "align", "tree"} & results["cpu_seconds"].keys()


def train(work, directory, *options, data=None, net=None):
    paths = f"--net={net or work / 'net.xconfig'}", f"--data={data or work / 'features'}"
    return "train", *paths, f"--dir={directory}", "--threads=1", "--device=cpu", *options


@pytest.fixture
def few(chain, tmp_path):
    data = shutil.copytree(chain / "features", tmp_path / "data")
    (data / "feats.scp").write_text("".join((data / "feats.scp").open().readlines()[::9]))
    return data


@pytest.mark.parametrize("objective", ["lfmmi", "ctc"])
def test_bad_utterances_are_named_counted_and_harmless(objective, chain, few, tmp_path):
    keys = [key for key, _ in read_table(f"scp:{few}/feats.scp")]
    text = read_transcripts(few / "text")
    word = text[keys[5]][0]
    text |= {keys[0]: [word] * 100, keys[1]: [word, "ZÉBRA"], keys[2]: []}
    del text[keys[3]]
    (few / "text").write_text("".join(f"{k} {' '.join(words)}\n" for k, words in text.items()))
    net = tmp_path / "net.xconfig"
    net.write_text(CHAIN if objective == "lfmmi" else CTC)
    options = [f"--lang={chain}/lang"] if objective == "lfmmi" else []
    log = run_ok(
        *train(
            chain, tmp_path, f"--objective={objective}", *options, "--epochs=1", data=few, net=net
        )
    ).err
    skipped = (tmp_path / "skipped.txt").read_text().splitlines()
    assert f"{3 if options else 2} of 40 utterances are left out" in log
    assert all(line in log for line in skipped)
    assert keys[0] in skipped[0]
    assert "too few for its transcript" in skipped[0]
    assert keys[3] in skipped[-1]
    assert not options or "'ZÉBRA' is not in the lexicon" in skipped[1]
    assert all(math.isfinite(line["objective"]) for line in json_lines(tmp_path / "log.jsonl"))


@pytest.mark.parametrize("source", ["ali", "tree", None])
def test_a_resumed_run_gives_the_same_model(source, chain, few, tmp_path):
    options = ["--objective=lfmmi", "--epochs=2", "--minibatch-size=8", "--checkpoint-steps=3"]
    options += [f"--ali={chain / source}"] if source else []
    options += [f"--lang={chain}/lang"] if source != "tree" else []
    command = train(chain, tmp_path, *options, "--time-mask=5", data=few)
    run_ok(*command)
    expected = (tmp_path / "final.mdl").read_bytes()
    for file in [tmp_path / "final.mdl", *sorted(tmp_path.glob("checkpoints/epoch*"))[-2:]]:
        file.unlink()
    assert "resuming from epoch 1" in run_ok(*command).err
    assert (tmp_path / "final.mdl").read_bytes() == expected


@pytest.mark.parametrize("objective", ["lfmmi", "ctc"])
def test_two_workers_equal_one_with_twice_the_utterances(objective, chain, few, tmp_path):
    net = tmp_path / "net.xconfig"
    body = (
        "\n".join(BODY.splitlines()[:3]) + "\nrelu-layer name=hidden dim=32 self-repair-scale=0\n"
    )
    net.write_text(f"{body}output-layer name=output dim=$num_targets\n")
    options = [
        f"--objective={objective}",
        "--epochs=1",
        "--natural-gradient=false",
        "--time-mask=9",
    ]
    options += [f"--lang={chain}/lang"] if objective == "lfmmi" else []
    for name, own in (("one", ["--minibatch-size=8"]), ("two", ["--minibatch-size=4", "--nj=2"])):
        run_ok(*train(chain, tmp_path / name, *options, *own, data=few, net=net))
    one, two = (nnetbuild.load(tmp_path / name / "final.mdl") for name in ("one", "two"))
    torch.testing.assert_close(two.state_dict(), one.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_tree_is_made_to_fit_a_fixed_output(chain, few, tmp_path):
    net = tmp_path / "fixed.xconfig"
    net.write_text(CHAIN.replace("$num_targets", "50"))
    options = "--objective=lfmmi", f"--lang={chain}/lang", "--epochs=1"
    run_ok(*train(chain, tmp_path, *options, data=few, net=net))
    assert nnetbuild.load(tmp_path / "final.mdl").transitions.num_pdfs == 50


def test_models_change_their_objective_with_a_new_output(chain, ctc, few, tmp_path):
    for work, options in (
        (chain, ["--objective=ctc"]),
        (ctc, ["--objective=lfmmi", f"--lang={chain}/lang"]),
    ):
        folder = tmp_path / work.name
        command = train(
            work, folder, *options, "--epochs=1", data=few, net=work / "model/final.mdl"
        )
        assert "--replace-output" in refused(*command)
        run_ok(*command, "--replace-output")
        assert (folder / "tokens.txt").exists() == (work == chain)


def test_a_ctc_model_is_fine_tuned_with_its_tokens_and_decoded_greedily(ctc, few, tmp_path):
    run_ok(*train(ctc, tmp_path, "--epochs=1", data=few, net=ctc / "model/final.mdl"))
    assert (tmp_path / "tokens.txt").read_text() == (ctc / "model/tokens.txt").read_text()
    command = "decode", f"--model={tmp_path}/final.mdl", f"--data={few}", f"--dir={tmp_path}/out"
    assert float(run_ok(*command).out.split()[1]) < 50
    assert "does not apply to greedy" in refused(*command, "--beam=10")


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
def test_mistakes(options, message, chain, few, tmp_path):
    flags = [
        o.replace("ALI", f"{chain}/ali").replace("LANG", f"{chain}/lang") for o in options.split()
    ]
    assert message in refused(*train(chain, tmp_path, *flags, data=few))


def test_deepspeech2_clips_its_relus_and_looks_both_ways():
    net = nnetbuild.load(
        ROOT / "conf/an4/deepspeech2.xconfig", variables={"num_targets": 28}
    ).eval()
    seen, features = {}, (100 * torch.randn(1, 100, 40)).requires_grad_()
    net.run({"input": features}, stride=3, observe=lambda node, y: seen.update({node.name: y}))
    for n in (1, 2):
        torch.testing.assert_close(seen[f"clipped{n}"], seen[f"conv{n}.batchnorm"].clamp(0, 20))
    seen["both2"][15].sum().backward()
    assert features.grad[0, :30].any()
    assert features.grad[0, 70:].any()

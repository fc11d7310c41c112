"""A recipe that makes its own i-vectors, and the model that it leaves."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from nnetbuild import Transcriber
from nnetbuild.data.corpus import read_corpus
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import read_symbols
from nnetbuild.parallel.team import ALONE
from nnetbuild.recipe.corpus_outline import CorpusOutline
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.recipe.stages import Stages
from tests.support.commands import refused, run_ok, stages_in
from tests.support.networks import layer, wrapped
from tests.support.paths import DEMO, FIXTURES

pytestmark = pytest.mark.xdist_group("ivector_stages")

TOY = FIXTURES / "v1"
SOURCE = "Append(input, ReplaceIndex(ivector, t, 0))"
TOY_NETWORK = wrapped(
    8,
    "input-node name=ivector dim=3\n"
    + layer("final", "Affine", "input-dim=11 output-dim=$num_targets", SOURCE)
    + layer("logprob", "LogSoftmax", "dim=$num_targets", "final"),
    "logprob",
)
SPEECH_NETWORK = """
input dim=6 name=ivector
input dim=$feat_dim name=input
fixed-affine-layer name=lda input=Append(-3,0,3,ReplaceIndex(ivector, t, 0)) affine-transform-file=lda.mat
relu-batchnorm-layer name=tdnn1 dim=64
relu-batchnorm-layer name=tdnn2 dim=64 input=Append(-6,0,6)
output-layer name=output dim=$num_targets
"""  # noqa: E501


def toy_recipe(root, *settings):
    """Return the command that runs the recipe in a copy of the toy task."""
    overrides = (f"--set={setting}" for setting in settings)
    return "run", root / "recipe.yaml", "--dir", root / "work", *overrides


@pytest.fixture(scope="module")
def finished_toy(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy") / "v1"
    shutil.copytree(TOY, root, ignore=shutil.ignore_patterns("work"))
    (root / "net.config").write_text(TOY_NETWORK)
    log = run_ok(*toy_recipe(root)).err
    assert stages_in(log) == ["extractor", "ivectors", "train", "model", "decode"]
    return root


@pytest.fixture
def toy(finished_toy, tmp_path):
    return shutil.copytree(finished_toy, tmp_path / "v1", symlinks=True)


def decoded(model, graph, data, folder, *options):
    """Return the text that `decode` writes, and its best paths' costs."""
    paths = f"--model={model}", f"--graph={graph}", f"--data={data}", f"--dir={folder}"
    run_ok("decode", *paths, "--threads=1", "--nbest=1", *options)
    return {path.name: path.read_text() for path in (folder / "text", *folder.glob("nbest*"))}


def test_the_model_works_on_its_own_and_as_with_tables(toy):
    data, graph, work = toy / "data", toy / "graph", toy / "work"
    run_ok("ivectors", f"--extractor={work}/extractor", f"--data={data}", f"--dir={toy}/tables")
    tables = f"--online-ivector-dir={toy}/tables"
    expected = decoded(work / "model", graph, data, toy / "out", tables)
    assert len(expected) == 2
    assert expected["text"] == (work / "decode/text").read_text()
    shutil.rmtree(work / "extractor")
    assert decoded(work / "train/final.mdl", graph, data, toy / "out") == expected
    checkpoint = work / "train/checkpoints/last"
    with_tables = decoded(checkpoint, graph, data, toy / "out", tables)
    assert decoded(checkpoint, graph, data, toy / "out") == with_tables
    moved = (work / "model").rename(toy / "moved")
    shutil.rmtree(work)
    assert decoded(moved, graph, data, toy / "out") == expected


def test_training_speakers_start_afresh_after_two_utterances(finished_toy, tmp_path):
    paths = f"--extractor={finished_toy}/work/extractor", f"--data={finished_toy}/data"
    run_ok("ivectors", *paths, f"--dir={tmp_path}", "--utts-per-spk-max=2")
    archives = tmp_path / "ivector_online.ark", finished_toy / "work/ivectors/ivector_online.ark"
    assert archives[0].read_bytes() == archives[1].read_bytes()


def test_a_killed_stage_starts_again_and_a_new_setting_spreads(toy):
    assert stages_in(run_ok(*toy_recipe(toy)).err) == []
    stamp = toy / "work/.stages/extractor.json"
    unfinished = json.loads(stamp.read_text())
    del unfinished["files"]
    stamp.write_text(json.dumps(unfinished))
    (toy / "work/extractor/final.dubm").write_text("cut sh")
    assert stages_in(run_ok(*toy_recipe(toy)).err) == ["extractor"]
    log = run_ok(*toy_recipe(toy, "extractor.num_iters=2")).err
    assert stages_in(log) == ["extractor", "ivectors", "train", "model", "decode"]


def test_settings_without_effect_are_refused(toy):
    assert "network's input sets it" in refused(*toy_recipe(toy, "extractor.ivector_dim=5"))
    for settings in (
        [f"net={TOY}/net.config"],
        [f"net={toy}/work/model/final.mdl"],
        [f"{name}_ivectors.online_ivector_dir={toy}/work/ivectors" for name in ("train", "test")],
    ):
        command = toy_recipe(toy, "extractor.num_gauss=2", *settings)
        assert "so 'extractor' does not apply" in refused(*command)


def test_further_training_keeps_the_extractor(toy):
    first = (toy / "work/model").rename(toy / "first")
    expected = (first / "ivector/final.ie").read_bytes()
    paths = f"--net={first}/final.mdl", f"--data={toy}/data", f"--ali={toy}/ali"
    for name, options in (("made", []), ("given", [f"--online-ivector-dir={toy}/work/ivectors"])):
        run_ok("train", *paths, f"--dir={toy}/{name}", "--epochs=1", "--threads=1", *options)
        assert (toy / name / "ivector/final.ie").read_bytes() == expected
    assert (toy / "made/final.mdl").read_bytes() == (toy / "given/final.mdl").read_bytes()

    shutil.rmtree(toy / "work")
    command = toy_recipe(toy, f"net={first}/final.mdl", "seed=1")
    assert stages_in(run_ok(*command).err) == ["ivectors", "train", "model", "decode"]
    assert (toy / "work/model/ivector/final.ie").read_bytes() == expected
    shutil.rmtree(first / "ivector")
    assert "only with the extractor that it was trained with" in refused(*command)


def test_a_model_refuses_an_extractor_that_is_not_its_own(toy):
    model = toy / "work/model"
    decode = "decode", f"--model={model}", f"--graph={toy}/graph", f"--data={toy}/data"
    decode = *decode, f"--dir={toy}/out"
    (model / "online_cmvn").touch()
    assert "global_cmvn.stats: cannot be read" in refused(*decode)
    (model / "online_cmvn").unlink()
    shutil.rmtree(model / "ivector")
    run_ok(*decode)  # The recipe's extractor lies nearby, and has the model's id.
    shutil.rmtree(toy / "work/extractor")
    assert "takes i-vectors" in refused(*decode)
    run_ok("ivector-extractor", f"--data={toy}/data", f"--dir={model}/ivector", "--ivector-dim=2")
    assert "another extractor" in refused(*decode)
    (model / "final.ie.id").unlink()
    assert "i-vectors of dimension 2" in refused(*decode)


def test_kaldis_xconfig_gets_the_stages(shared, tmp_path):
    xconfig = shared / "conformance/xconfig/mini_librispeech-run_tdnn_1i/network.xconfig"
    settings = [f"net={xconfig}", "features.num_mel_bins=40", "train.objective=lfmmi"]
    recipe = read_recipe(DEMO / "recipe.yaml", tmp_path, [*settings, "train.label_stride=1"])
    training = CorpusOutline.of(read_corpus(recipe.data.train))
    stages = Stages(recipe, training, tmp_path, ALONE, allow_pipes=False).in_order()
    needed = {stage.name: stage for stage in stages if stage.needed}
    assert list(needed)[4:8] == ["tree", "extractor", "ivectors", "train"]
    assert needed["extractor"].settings == [{"ivector_dim": 100}, 0]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A finished recipe for a little speech, beside its test features and their i-vectors."""
    root = tmp_path_factory.mktemp("speech")
    (root / "net.xconfig").write_text(SPEECH_NETWORK)
    settings = (
        f"net={root}/net.xconfig",
        f"data.train={DEMO}/corpus/test",
        "perturb.speeds=0.9,1",
        "gmm.iterations=6",
    )
    overrides = (f"--set={setting}" for setting in settings)
    run_ok("demo", "--dir", root / "work", "--threads=1", "--device=cpu", *overrides)
    data = f"--data={DEMO}/corpus/test"
    run_ok("features", data, f"--dir={root}/test", f"--fbank-config={root}/work/model/fbank.conf")
    run_ok("ivectors", f"--extractor={root}/work/model/ivector", data, f"--dir={root}/tables")
    return root


@pytest.mark.slow
def test_kaldi_gives_the_same_words(speech, kaldi):
    model = speech / "work/model"
    assert json.loads((speech / "work/results.json").read_text())["wer"] < 30
    script = f"""
        apply-cmvn --utt2spk=ark:test/utt2spk scp:test/cmvn.scp scp:test/feats.scp ark:- |
        nnet3-latgen-faster --acoustic-scale=0.3 --beam=15 --max-active=7000 --lattice-beam=1 \
            --online-ivectors=scp:tables/ivector_online.scp --online-ivector-period=10 \
            {model}/final.mdl {model}/graph/HCLG.fst ark:- ark:/dev/null ark,t:-
    """
    words = {str(number): word for word, number in read_symbols(model / "graph/words.txt").items()}
    rows = map(str.split, kaldi("bash", "-ec", script, cwd=speech).splitlines())
    expected = [" ".join([key, *map(words.get, numbers)]) for key, *numbers in rows]
    assert (speech / "work/decode/text").read_text().splitlines() == expected


@pytest.mark.slow
def test_perturbed_copies_have_ivectors(speech):
    for_training = dict(read_table(f"scp:{speech}/work/ivectors/ivector_online.scp"))
    assert for_training.keys() == dict(read_table(f"scp:{speech}/work/features/feats.scp")).keys()
    assert any(key.startswith("sp0.9-") for key in for_training)


@pytest.mark.slow
def test_workers_align_as_one_process_does_with_tables(speech, tmp_path):
    work = speech / "work"
    command = "align", f"--model={work}/model", f"--lang={work}/lang", f"--data={speech}/test"
    run_ok(*command, f"--dir={tmp_path}/one", f"--online-ivector-dir={speech}/tables")
    run_ok(*command, f"--dir={tmp_path}/two", "--workers=2", "--threads=1")
    assert (tmp_path / "one/ali.1.gz").read_bytes() == (tmp_path / "two/ali.1.gz").read_bytes()


@pytest.mark.slow
def test_a_recording_is_transcribed_as_a_new_speakers_utterance(speech, tmp_path):
    samples, rate = soundfile.read(DEMO / "corpus/test/synth_john.opus", frames=100_000)
    soundfile.write(tmp_path / "one.wav", samples, rate)
    (tmp_path / "wav.scp").write_text(f"one {tmp_path}/one.wav\n")
    model = speech / "work/model"
    text = decoded(model, model / "graph", tmp_path, tmp_path / "out")["text"]
    transcribe = Transcriber(model, device="cpu")
    words = [word.word for word in transcribe(tmp_path / "one.wav")]
    assert words == text.split()[1:] != []
    assert transcribe(np.zeros(10), rate) == []

"""Training and decoding on the stand-in for a GPU, and what a step would ask of a real one."""

import json
import shutil

import pytest
import torch

import nnetbuild
from nnetbuild.train.loop import Trainer
from tests.support.commands import run_ok
from tests.support.files import json_lines
from tests.support.networks import inputs_for
from tests.support.stand_in_gpu import DEVICE

pytestmark = pytest.mark.xdist_group("demo")

SMALL = """
input name=input dim=$feat_dim
conv-relu-batchnorm-layer name=cnn height-subsample-out=3 num-filters-out=2 {offsets}
tdnnf-layer name=tdnnf dim=16 bottleneck-dim=4 time-stride=3 bypass-scale=0
output-layer name=output dim=$num_targets include-log-softmax={has_softmax}
"""
LSTM = """
input name=input dim=4
fast-lstmp-layer name=lstm cell-dim=8 recurrent-projection-dim=2 non-recurrent-projection-dim=2
output-layer name=output dim=3
"""


class EnoughStepsError(Exception):
    """Ends a run once its steps have been counted."""


def test_it_is_strict(gpu):
    there = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="on the device and on cpu"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="NumPy"):
        there.numpy()
    gpu.reset()
    assert (there * torch.tensor([2.0, 3.0], device=DEVICE)).sum().item() == 5
    assert (gpu.launches.total(), gpu.waits.total()) == (3, 2)


@pytest.fixture(scope="module")
def few(demo_work, tmp_path_factory):
    """The features of the demo's four shortest utterances."""
    folder = tmp_path_factory.mktemp("few") / "data"
    shutil.copytree(demo_work / "features", folder, ignore=shutil.ignore_patterns("*.ark"))
    lengths = dict(map(str.split, (folder / "utt2num_frames").read_text().splitlines()))
    originals = [key for key in lengths if not key.startswith("sp")]
    chosen = sorted(originals, key=lambda key: int(lengths[key]))[:4]
    (folder / "spk2utt").unlink()
    for path in (*folder.glob("utt2*"), folder / "text", folder / "feats.scp"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if line.split()[0] in chosen))
    return folder


def training(objective, net, data, demo_work):
    """Return a command without its directory, device or epochs."""
    sources = [f"--lang={demo_work}/lang", "--leaves=30"] if objective == "lfmmi" else []
    if objective == "xent":
        sources = [f"--ali={demo_work}/ali", "--chunk-width=30"]
    fixed = "--threads=1", "--minibatch-size=2", "--held-out-fraction=0", "--average-fraction=0.5"
    return "train", f"--objective={objective}", f"--net={net}", f"--data={data}", *sources, *fixed


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["xent", "lfmmi", "ctc"])
def test_it_trains_and_resumes_as_the_cpu(objective, few, demo_work, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("NNETBUILD_TRITON", "0")  # The fallbacks run nowhere else.
    offsets = "time-offsets=-1,0 height-offsets=-1,0,1"
    net = tmp_path / "net.xconfig"
    net.write_text(SMALL.format(offsets=offsets, has_softmax=str(objective != "lfmmi").lower()))
    command = training(objective, net, few, demo_work)
    for device in ("cpu", "cuda"):
        for epochs in (1, 2):
            flags = f"--dir={tmp_path / device}", f"--device={device}", f"--epochs={epochs}"
            log = run_ok(*command, *flags).err
        assert "resuming" in log
    assert gpu.launches.total() > 1000
    on_cpu, on_gpu = (nnetbuild.load(tmp_path / device / "final.mdl") for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), atol=2e-3, rtol=1e-2)
    assert json_lines(tmp_path / "cuda/log.jsonl")[-1]["event"] == "final"


def test_it_decodes_as_the_cpu_does(few, demo_work, gpu, tmp_path):
    for device in ("cpu", "cuda"):
        model = f"--model={demo_work}/model", f"--graph={demo_work}/graph"
        run_ok(
            "decode", *model, f"--data={few}", f"--dir={tmp_path / device}", f"--device={device}"
        )
    assert gpu.launches.total()
    assert json.loads((tmp_path / "cuda/results.json").read_text())["wer"] < 50
    assert (tmp_path / "cuda/text").read_text() == (tmp_path / "cpu/text").read_text()


@pytest.mark.slow
def test_launches_and_waits_in_an_lfmmi_step(shared, few, demo_work, gpu, tmp_path, monkeypatch):
    config = (shared / "benchmark-nets/tdnnf.config").read_text()
    for old, new in (
        ("=768", "=128"),  # As many launches, with less arithmetic.
        ("input dim=40", "input dim=24"),
        ("input-dim=120", "input-dim=72"),
        ("output-dim=2000", "output-dim=$num_targets"),
        ("LogSoftmaxComponent dim=2000", "NoOpComponent dim=$num_targets"),
    ):
        config = config.replace(old, new)
    (tmp_path / "net.config").write_text(config)
    # So that the fifth step, and none before it but the first, updates the Fisher estimates.
    monkeypatch.setattr("nnetbuild.optim.fisher._EAGER_STEPS", 0)
    monkeypatch.setattr("nnetbuild.optim.fisher._WARM_UP_ROUNDS", 0)
    gpu.runs_kernels = False
    counts = []
    take_step = Trainer._take_step

    def counted(trainer, step):
        gpu.reset()
        take_step(trainer, step)
        counts.append((gpu.launches.total(), gpu.waits.total()))
        if len(counts) == 5:
            raise EnoughStepsError
        return 0.0

    monkeypatch.setattr(Trainer, "_take_step", counted)
    command = training("lfmmi", tmp_path / "net.config", few, demo_work)
    with pytest.raises(EnoughStepsError):
        run_ok(*command, f"--dir={tmp_path}/exp", "--device=cuda", "--epochs=9")
    print("Launches and waits in each step:", counts)
    _, plain, _, with_constraint, with_fisher_update = counts
    assert max(plain[0], with_constraint[0]) <= 800
    assert plain[1] == with_constraint[1] == 1
    assert with_fisher_update[1] <= 4


@pytest.mark.parametrize("is_fused", [True, False])
def test_an_lstm_never_waits(is_fused, gpu, tmp_path):
    (tmp_path / "net.xconfig").write_text(LSTM)
    net = nnetbuild.load(tmp_path / "net.xconfig").to(DEVICE)
    net.optimize = is_fused
    inputs = inputs_for(net, 6, 2, device=DEVICE)
    gpu.reset()
    net(inputs).sum().backward()
    assert gpu.launches.total()
    assert not gpu.waits

"""The option `--slow`, and the fixtures that several packages' tests share."""

import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from nnetbuild.cli.start_up import keep_freed_memory
from tests.support.commands import run_ok
from tests.support.paths import DEMO, ROOT
from tests.support.requirements import missing

pytest_plugins = [
    "tests.support.jobs",
    "tests.support.kubernetes",
    "tests.support.lookahead",
    "tests.support.published",
    "tests.support.slurm",
    "tests.support.stand_in_gpu",
    "tests.support.store",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("NNETBUILD_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For commands, unless a test gives them --threads.
keep_freed_memory()  # As the program does when it starts, which makes training faster.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless `--slow`, `-m` or their node ids ask for them."""
    if config.getoption("--slow") or config.getoption("-m"):
        return
    node_ids = _node_ids_given(config)
    kept = []
    left_out = []
    for item in items:
        if item.get_closest_marker("slow") and not _is_named(item, node_ids):
            left_out.append(item)
        else:
            kept.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def _node_ids_given(config):
    """Return the file and the test's name in each argument of the form FILE::NAME."""
    parts = (argument.partition("::") for argument in config.args)
    folder = config.invocation_params.dir
    return {((folder / file).resolve(), name) for file, _, name in parts if name}


def _is_named(item, node_ids):
    """Whether one of these names the test, with or without its parameters."""
    return any((item.path.resolve(), name) in node_ids for name in (item.name, item.originalname))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise scan all the modules and tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.default_generator.manual_seed(0)
    if item.get_closest_marker("cuda"):
        torch.cuda.manual_seed_all(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    path = ROOT.parent / "shared"
    if not (path / "kaldi-an4").is_dir():
        missing("needs the reference data in ../shared")
    return path


@pytest.fixture(scope="session")
def an4(shared):
    """What Kaldi made of AN4: features, alignments, models and graphs."""
    return shared / "kaldi-an4"


@pytest.fixture(scope="session")
def kaldi():
    """Runs one of Kaldi's programs, and returns its standard output."""
    folder = Path(os.environ.get("KALDI_BIN", ROOT / ".kaldi/bin"))
    environment = os.environ | {
        "PATH": f"{os.environ['PATH']}:{folder}",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if not shutil.which("nnet3-compute", path=environment["PATH"]):
        missing("needs Kaldi's programs; see docs/development.md")

    def run(*command, cwd=None):
        result = subprocess.run(
            list(map(str, command)), env=environment, cwd=cwd, capture_output=True, check=False
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
        return result.stdout.decode(errors="replace")

    return run


@pytest.fixture(scope="session")
def an4_sample(shared, an4, tmp_path_factory):
    """The audio of 300 training utterances, from every speaker."""
    folder = tmp_path_factory.mktemp("an4")
    script = ROOT / "recipes/an4/local/prepare_data.sh"
    subprocess.run([script, shared / "data/an4", folder], check=True)
    for name in ("wav.scp", "text", "utt2spk"):
        lines = (folder / "train" / name).read_text().splitlines(keepends=True)
        (folder / "train" / name).write_text("".join(lines[n * 948 // 300] for n in range(300)))
    return folder / "train"


@pytest.fixture(scope="session")
def demo_work(tmp_path_factory):
    """The work directory of a finished demo. Tests must not change it."""
    work = tmp_path_factory.mktemp("demo") / "work dir"
    run_ok("run", DEMO / "recipe.yaml", "--dir", work, "--threads=1", "--device=cpu")
    return work

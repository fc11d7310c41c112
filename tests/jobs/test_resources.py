"""Choosing a job's resources from flags, the recipe and Kaldi's cmd.sh."""

from dataclasses import replace
from pathlib import Path

import pytest

from nnetbuild.jobs.backends.slurm import sbatch_options
from nnetbuild.jobs.names import find_job
from nnetbuild.jobs.resources import choose_resources
from nnetbuild.jobs.settings import ClusterSettings, parse_seconds
from tests.support.commands import refused
from tests.support.paths import FIXTURES


def choose_with_cmd_sh(text, section=None, **flags):
    Path("cmd.sh").write_text(text)
    return choose_resources(section or ClusterSettings(), flags, Path("recipe.yaml"))


def test_flags_override_the_recipe_which_overrides_cmd_sh(project):
    text = """# it's a comment
        base='utils/slurm.pl --mem 4G'; touch pwned
        export train_cmd="$base --gpu 1 \\
            --num-threads=3 -p slow --time 1:00:00"  # and another
        if [ "$(hostname -d)" == x ]; then export decode_cmd=queue.pl; fi
    """
    cluster = choose_with_cmd_sh(
        text, ClusterSettings(partition="fast", nodes=4), nodes=2, workers=4
    )
    job = replace(find_job(str(FIXTURES / "job_v1")), cluster=cluster)
    expected = "--nodes=2 --cpus-per-task=6 --gres=gpu:2 --mem=8192M --partition=fast"
    assert {*expected.split(), "--time=1:00:00", "--signal=B:USR1@60"} < {*sbatch_options(job)}
    assert not Path("pwned").exists()


def test_a_cluster_recipe_can_be_tried_here(project, caplog):
    section = ClusterSettings(backend="slurm", partition="gpu", workers=2)
    cluster = choose_with_cmd_sh("train_cmd=queue.pl", section, backend="local")
    assert cluster == ClusterSettings(backend="local", workers=2)
    assert "partition does not apply" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decode_cmd=run.pl", "expected a line"),
        ("\ntrain_cmd='slurm.pl --config x'", ":2: '--config' cannot be honoured"),
        ("train_cmd='slurm.pl --mem'", "needs a value"),
        ("train_cmd='slurm.pl --mem much'", ":1: memory must be"),
        ("train_cmd='slurm.pl --gpu 2'", "must be 0 or 1"),
        ("train_cmd='run.pl --mem 2G'", ":1: the local back end cannot honour memory"),
        ("train_cmd='run.pl --max-jobs-run 0'", "below workers"),
        ('train_cmd="slurm.pl -p $(cat p)"', "not run"),
        ("if x; then\n  train_cmd=run.pl\nfi", ":2: train_cmd depends"),
        ("train_cmd='run.pl", "never closed"),
    ],
)
def test_mistakes_in_cmd_sh(text, message, project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("cmd.sh").write_text(text)
    assert message in refused("submit", "recipe.yaml", "--dir", "exp")


def test_slurms_forms_of_time():
    times = ("90", "1:30", "1:00:30", "1-2", "1-0:30")
    assert [parse_seconds(text) for text in times] == [5400, 90, 3630, 93600, 88200]

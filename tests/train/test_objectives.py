"""Adding an objective: one class, and one line in the table."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from nnetbuild.data.batches import NO_LABEL
from nnetbuild.errors import InputError
from nnetbuild.train.checkpoints import read_checkpoint
from nnetbuild.train.objectives.base import Loss, Objective, Quality
from nnetbuild.train.objectives.table import OBJECTIVES, Listing
from tests.support.commands import refused, run_ok
from tests.support.files import json_lines


class Brier(Objective):
    """The squared distance between each frame's posteriors and its aligned pdf."""

    is_sequential = False
    origin = "the alignments have another number of pdfs"

    def __init__(self, alignments):
        self.alignments = alignments
        self.transitions = alignments.transitions
        self.subsampling = alignments.subsampling

    @classmethod
    def check_sources(cls, name, settings, sources):
        if not sources.ali:
            raise InputError("the Brier score needs --ali")
        super().check_sources(name, settings, sources)

    @classmethod
    def make(cls, settings, sources, material):
        return cls(material.alignments)

    def target(self, utterance, frames):
        return np.zeros(0, int)

    def save(self, directory):
        (directory.root / "brier").touch()

    def loss(self, outputs, batch):
        labels = batch.labels.T
        distances = self._distances(outputs[0][labels != NO_LABEL], labels[labels != NO_LABEL])
        return Loss(distances.sum(), -distances.sum().detach(), len(distances))

    def evaluate(self, utterances):
        distances = [self._distances(output, labels) for output, labels, _ in utterances]
        return Quality(-torch.cat(distances).mean().item())

    def _distances(self, log_posteriors, labels):
        wanted = torch.eye(self.transitions.num_pdfs)[labels.tolist()]
        return (log_posteriors.exp() - wanted).square().sum(1)


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "brier", Listing(f"{__name__}:Brier", ("chunk_width",)))


def test_a_listed_objective_trains_and_resumes(task, listed):
    options = ["--objective=brier", "--learning-rate=0.02"]
    run_ok(*task.command(*options, "--epochs=2"))
    assert "resuming from epoch 2" in run_ok(*task.command(*options, "--epochs=4")).err
    assert json_lines(task.dir / "log.jsonl")[-1]["objective"] > -0.5  # A guess gives -7/8.
    assert (task.dir / "brier").exists()
    assert read_checkpoint(task.dir / "checkpoints/last").settings["objective"] == "brier"
    assert "different objective" in refused(*task.command("--epochs=5"))


def test_a_listed_objective_checks_its_sources_and_settings(task, listed):
    command = task.command("--objective=brier")
    assert "needs --ali" in refused(*(part for part in command if not part.startswith("--ali")))
    assert "label_stride does not apply to objective=brier" in refused(*command, "--label-stride=2")


def test_settings_are_checked_without_torch():
    program = (
        "import sys; from nnetbuild.train.settings import TrainSettings; "
        "TrainSettings(objective='ctc'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

"""The training log, as JSON Lines."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from nnetbuild.io.atomic import write_lines
from nnetbuild.optim.sgd import NaturalGradientSGD
from nnetbuild.train.checkpoints import Progress


class Journal:
    def __init__(
        self, path: Path | None, progress: Progress, optimizer: NaturalGradientSGD
    ) -> None:
        """Lines from after the checkpoint that the run resumes from are dropped.

        Without a path, nothing is written.
        """
        self._path, self._progress, self._optimizer = path, progress, optimizer
        if path:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
            write_lines(path, (line for line in lines if 0 < _step_of(line) <= progress.step))
        self._start_interval()

    def write(self, event: str, **values: Any) -> None:
        if not self._path:
            return
        progress = self._progress
        record = {"event": event, "epoch": progress.epoch, "step": progress.step}
        record |= {"frames": progress.frames}
        for key, value in values.items():
            record[key] = None if isinstance(value, float) and not math.isfinite(value) else value
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def add_step(self, objective: float, labels: int) -> None:
        if math.isfinite(objective):
            self._objective += objective
            self._labels += labels

    def end_interval(self, learning_rate: float) -> None:
        """Log the steps since the last call, with the share of them on which each limit acted."""
        optimizer = self._optimizer
        steps = optimizer.steps - self._steps
        if not steps:
            return
        self.write(
            "train",
            objective=self._objective / self._labels if self._labels else None,
            learning_rate=learning_rate,
            workers=self._progress.workers,
            effective_batch=self._progress.effective_batch,
            global_max_change=(optimizer.global_max_change_count - self._global_count) / steps,
            max_change={
                name: (count - self._counts[name]) / steps
                for name, count in optimizer.max_change_counts.items()
            },
            skipped_steps=optimizer.skipped_steps - self._skipped,
        )
        self._start_interval()

    def _start_interval(self) -> None:
        optimizer = self._optimizer
        self._objective, self._labels = 0.0, 0
        self._steps, self._skipped = optimizer.steps, optimizer.skipped_steps
        self._global_count = optimizer.global_max_change_count
        self._counts = Counter(optimizer.max_change_counts)


def _step_of(line: str) -> float:
    """The step whose checkpoint makes a line permanent."""
    try:
        record = json.loads(line)
        return math.inf if record["event"] == "final" else int(record["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # A line that a kill cut short.

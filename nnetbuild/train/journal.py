"""The training log, as JSON Lines."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnetbuild.io.atomic import write_lines
from nnetbuild.optim.sgd import NaturalGradientSGD
from nnetbuild.train.checkpoints import Progress


@dataclass
class _Interval:
    """The steps of one `train` line: the optimizer's counts before them, and their sums."""

    steps_before: int
    skipped_before: int
    global_limits_before: int
    limits_before: Counter[str]  # By component.
    objective: float = 0.0
    output_frames: int = 0


class Journal:
    """Writes the log of a run. Without a path, as for any worker but the leader, it writes nothing.

    Lines from after the checkpoint that the run resumes from are dropped.
    """

    def __init__(
        self, path: Path | None, progress: Progress, optimizer: NaturalGradientSGD
    ) -> None:
        self._path = path
        self._progress = progress
        self._optimizer = optimizer
        self._interval = self._new_interval()
        if path:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
            write_lines(path, (line for line in lines if 0 < _step_of(line) <= progress.step))

    def write(self, event: str, **values: Any) -> None:
        """Add a line with these values and the run's counts. What is not finite becomes null."""
        if not self._path:
            return
        record = {
            "event": event,
            "epoch": self._progress.epoch,
            "step": self._progress.step,
            "frames": self._progress.frames,
        }
        for key, value in values.items():
            record[key] = None if isinstance(value, float) and not math.isfinite(value) else value
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def add_step(self, objective: float, output_frames: int) -> None:
        """Count a step's summed objective towards the next `train` line, if it is finite."""
        if math.isfinite(objective):
            self._interval.objective += objective
            self._interval.output_frames += output_frames

    def end_interval(self) -> None:
        """Log the steps since the last call, with the share of them on which each limit acted."""
        optimizer = self._optimizer
        interval = self._interval
        steps = optimizer.steps - interval.steps_before
        if not steps:
            return
        frames = interval.output_frames
        global_limits = optimizer.global_max_change_count - interval.global_limits_before
        self.write(
            "train",
            objective=interval.objective / frames if frames else None,
            learning_rate=optimizer.param_groups[0]["lr"],
            workers=self._progress.workers,
            effective_batch=self._progress.effective_batch,
            global_max_change=global_limits / steps,
            max_change={
                name: (count - interval.limits_before[name]) / steps
                for name, count in optimizer.max_change_counts.items()
            },
            skipped_steps=optimizer.skipped_steps - interval.skipped_before,
        )
        self._interval = self._new_interval()

    def max_change_summary(self) -> str:
        """Return, for a message, the share of all steps on which each limit acted."""
        optimizer = self._optimizer
        counts = {"global": optimizer.global_max_change_count, **optimizer.max_change_counts}
        shares = [
            f"{name} {count / optimizer.steps:.1%}" for name, count in counts.items() if count
        ]
        return ", ".join(shares) or "none"

    def _new_interval(self) -> _Interval:
        optimizer = self._optimizer
        return _Interval(
            steps_before=optimizer.steps,
            skipped_before=optimizer.skipped_steps,
            global_limits_before=optimizer.global_max_change_count,
            limits_before=Counter(optimizer.max_change_counts),
        )


def _step_of(line: str) -> float:
    """Return the step whose checkpoint makes a line permanent."""
    try:
        record = json.loads(line)
        return math.inf if record["event"] == "final" else int(record["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # A line that a kill cut short.

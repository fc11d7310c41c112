"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from operator import add
from pathlib import Path
from signal import SIGTERM, SIGUSR1
from typing import Any

import numpy as np
import torch

from nnetbuild.data.batches import Batch, Division, Step
from nnetbuild.errors import DivergenceError, WorkerError
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.plan import Observer
from nnetbuild.optim.combining import add_over_workers
from nnetbuild.optim.schedule import learning_rate
from nnetbuild.optim.sgd import NaturalGradientSGD
from nnetbuild.parallel.distributed import group_for
from nnetbuild.parallel.distributed import log as worker_log
from nnetbuild.parallel.team import Team
from nnetbuild.progress import progress_bar
from nnetbuild.signals import STOPPED, on_signals
from nnetbuild.train.averaging import ModelAverage, measuring_batch_norm
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, Progress
from nnetbuild.train.controls import Controls
from nnetbuild.train.divergence import first_exploding_component, is_hopeless
from nnetbuild.train.examples import Example, Examples, batches_of, hold_out
from nnetbuild.train.feeding import computing_in, feed, prefetched
from nnetbuild.train.journal import Journal
from nnetbuild.train.objectives.base import Evaluated, Quality
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_PATIENCE = 10  # Bad steps in a row that end the run.
_BATCH_NORM_FRAMES = 50_000
_PROBE_UTTERANCES = 10


class Trainer:
    def __init__(
        self,
        network: Network,
        outputs: tuple[str, ...],
        controls: Controls,
        examples: Examples,
        folder: CheckpointFolder,
        settings: TrainSettings,
        identity: dict[str, Any],
        device: torch.device,
        resume: Checkpoint | None,
        team: Team,
    ) -> None:
        self._team = team
        self.network = network.to(device).train()
        self.training, self.held_out = hold_out(examples.all, settings.held_out_fraction)
        self._examples, self._folder = examples, folder
        self._settings, self._identity, self._seed = settings, identity, identity["seed"]
        self._controls = controls
        context = network.left_context, network.right_context
        self._batches = batches_of(examples, self.training, settings, context)
        self._objective, self._outputs, self._device = examples.objective, outputs, device
        count = settings.accumulation
        parts, first = team.size * count, team.rank * count
        self._division = Division(
            settings.minibatch_size * parts, parts, range(first, first + count)
        )
        self._chunks_per_epoch = self._batches.chunks_per_epoch
        self._steps_per_epoch = -(-self._chunks_per_epoch // self._division.chunks)
        self._planned_steps = settings.epochs * self._steps_per_epoch
        self._group = group_for(device) if team.size > 1 else None
        self._optimizer = NaturalGradientSGD(
            network,
            settings.learning_rate,
            settings.max_param_change,
            momentum=settings.momentum,
            l2_regularize_factor=settings.l2_regularize_factor,
            natural_gradient=settings.natural_gradient,
            component_max_change=settings.component_max_change,
            max_skipped_steps=_PATIENCE,
            process_group=None if settings.averaging_period else self._group,
        )
        if settings.averaging_period and team.size == 1:
            log.warning("averaging_period has no effect with one worker")
        self._average = ModelAverage(network)
        self._hopeless_steps, self._stop_signal, self._must_stop = 0, 0, False
        self.progress = Progress()
        if resume:
            self._restore(resume)
        progress = self.progress
        progress.workers, progress.accumulation = team.size, count
        progress.effective_batch = self._division.chunks
        self.total_steps = progress.step + self._planned_steps - self._schedule_step
        controls.set_dropout(self._schedule_step / self._planned_steps)
        path = folder.path.parent / "log.jsonl" if team.leads else None
        self._journal = Journal(path, progress, self._optimizer)

    @property
    def _schedule_step(self) -> int:
        """The steps that the data so far would have taken with the present workers."""
        left = -(-(self._chunks_per_epoch - self.progress.position) // self._division.chunks)
        return (self.progress.epoch + 1) * self._steps_per_epoch - left

    def train(self) -> None:
        progress = self.progress
        with (
            on_signals((SIGTERM, SIGUSR1), partial(setattr, self, "_stop_signal")),
            progress_bar("training", self.total_steps, progress.step) as advance,
        ):
            if not progress.step:
                self._checkpoint()
            while progress.epoch < self._settings.epochs:
                if not progress.position:
                    progress.epoch_batch = progress.effective_batch
                source = replace(self._batches, batch_size=progress.epoch_batch)
                steps = source.steps(self._seed, progress.epoch, progress.position, self._division)
                for step in prefetched(steps) if self._device.type == "cuda" else steps:
                    objective = self._step(step)
                    advance(f"epoch {progress.epoch}, objective {objective:.2f}")
                    self._after_step(step)

    def _step(self, step: Step) -> float:
        progress, settings = self.progress, self._settings
        # As in Kaldi, workers that train apart take larger steps, which the average then undoes.
        self._optimizer.param_groups[0]["lr"] = (
            self._team.size if settings.averaging_period else 1
        ) * learning_rate(
            self._schedule_step,
            self._planned_steps,
            settings.learning_rate,
            settings.final_learning_rate or settings.learning_rate / 10,
            settings.warmup_steps,
        )
        with computing_in(settings.precision, self._device):
            totals = self._backpropagate(step)
        try:
            self._optimizer.step()
        except DivergenceError as error:
            raise self._diverged(step, error.component) from None
        objective, labels, frames, signals = self._team.add_up(
            *map(float, totals), self._stop_signal
        )
        self._must_stop = bool(signals)
        per_frame = objective / max(labels, 1)
        self._hopeless_steps = self._hopeless_steps + 1 if is_hopeless(per_frame) else 0
        if self._hopeless_steps >= _PATIENCE:
            raise self._diverged(step)

        self._journal.add_step(objective, int(labels))
        progress.step += 1
        progress.frames += int(frames)
        finished, progress.position = divmod(
            progress.position + step.chunks, self._chunks_per_epoch
        )
        progress.epoch += finished
        self._controls.set_dropout(self._schedule_step / self._planned_steps)
        return per_frame

    def _backpropagate(self, step: Step) -> list[torch.Tensor | float]:
        """This worker's objective, which stays on its device, and its output and input frames."""
        self._optimizer.zero_grad()
        totals: list[torch.Tensor | float] = [0, 0, 0]
        for number, (part, batch) in enumerate(step.batches.items()):
            if number:
                self._optimizer.accumulate()
            # Seeding each step means that dropout's masks need no place in a checkpoint.
            seeds = np.random.SeedSequence([self._seed, self.progress.step])
            torch.manual_seed(seeds.generate_state(part + 1)[part])
            with torch.autocast(
                self._device.type, torch.bfloat16, self._settings.precision == "bf16"
            ):
                outputs = [output.float() for output in self._feed(batch)]
            loss, objective, labels = self._objective.loss(outputs, batch)
            loss.backward()  # type: ignore[no-untyped-call]
            totals = list(map(add, totals, (objective.double(), labels, batch.frames)))
        return totals

    def _after_step(self, step: Step) -> None:
        progress, settings = self.progress, self._settings

        def every(period: int) -> bool:
            return period > 0 and progress.step % period == 0

        due = self._must_stop or not progress.position or every(settings.checkpoint_steps)
        trains_apart = self._group is not None and settings.averaging_period
        if not trains_apart or due or every(settings.averaging_period):
            if trains_apart:
                parameters = [p.detach() for p in self.network.parameters() if p.requires_grad]
                add_over_workers(parameters, self._group, 1 / self._team.size)
            if self._is_averaging:
                self._average.add()
        if due or every(settings.log_steps):
            self._journal.end_interval(self._optimizer.param_groups[0]["lr"])
        is_last = progress.epoch == settings.epochs
        if due and not self._checkpoint() and (is_last or self._must_stop):
            raise self._diverged(step)
        if self._must_stop and not is_last:
            raise WorkerError(
                f"stopped at epoch {progress.epoch}, step {progress.step}, with a checkpoint; "
                "run the same command to go on",
                STOPPED,
            )

    @property
    def _is_averaging(self) -> bool:
        share = 1 - self._settings.average_fraction
        return self._schedule_step > round(share * self._planned_steps)

    def _evaluate(self) -> Quality:
        examples = self.held_out or self.training[:_PROBE_UTTERANCES]
        quality = self._objective.evaluate(self._evaluated(examples))
        self.network.train()
        return quality

    def _evaluated(self, examples: list[Example]) -> Iterator[Evaluated]:
        stride, extra = self._batches.subsampling, self._batches.extra_context
        evaluate = Evaluator(self.network, self._device, stride=stride, extra_context=extra)
        for (labels, target), output in evaluate.many(map(self._examples.whole, examples)):
            yield Evaluated(torch.from_numpy(output), labels, target)

    def _feed(self, batch: Batch, observe: Observer | None = None) -> list[torch.Tensor]:
        return feed(self.network, batch, self._batches, self._device, self._outputs, observe)

    def _checkpoint(self) -> bool:
        """Write one, unless the model is ruined: every checkpoint is one worth resuming from."""
        if not self._team.leads:
            counts = self.progress.epoch, self.progress.step
            worker_log.info("worker %d: epoch %d, step %d", self._team.rank, *counts)
        return self._team.from_leader(self._team.leads and self._write_checkpoint())

    def _write_checkpoint(self) -> bool:
        progress = self.progress
        if progress.step:
            quality = self._evaluate()
            if is_hopeless(quality.objective):
                return False
            self.network.priors = self._objective.priors(quality)
            progress.held_out_objective = quality.objective if self.held_out else None
            best = progress.best_objective
            if best is None or not self.held_out or quality.objective > best:
                progress.best_step, progress.best_objective = progress.step, quality.objective
            if self.held_out:
                self._journal.write("held_out", **quality.figures())
                log.info(
                    "epoch %d, step %d of %d: %s",
                    *(progress.epoch, progress.step, self.total_steps, quality),
                )
        self.network.provenance = {"epoch": progress.epoch, "step": progress.step}
        optimizer = self._optimizer.state_dict()
        state = {
            "optimizer": {"state": optimizer["state"], "counts": optimizer["counts"]},
            "average": {"count": self._average.count, "means": self._average.means},
        }
        checkpoint = Checkpoint(progress, self._identity, asdict(self._settings), state)
        with self._controls.thawed():
            self._folder.save(self.network, checkpoint)
        return True

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.progress = checkpoint.progress
        saved = checkpoint.state["optimizer"]
        state = {int(index): values for index, values in saved["state"].items()}
        # The rates and limits stay those of the settings, which the user may have lowered.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | saved | {"state": state})
        if self._is_averaging:
            self._average.restore(**checkpoint.state["average"])
        if self._team.leads:
            self._folder.tidy(self.progress)

    def finish(self) -> None:
        """Leave in the network the average, unless the last model does better on held-out data."""
        chosen, quality = "last", self._finalize()
        if self._average.count > 1:
            last_state = {name: value.clone() for name, value in self.network.state_dict().items()}
            self._average.swap()
            averaged = self._finalize()
            if self.held_out and not averaged.objective >= quality.objective:
                self.network.load_state_dict(last_state)
            else:
                chosen, quality = "average", averaged
        self.network.priors = self._objective.priors(quality)
        self._journal.write("final", model=chosen, **(quality.figures() if self.held_out else {}))
        if self.held_out:
            log.info("final model (the %s): %s", chosen, quality)
        self._log_limits()
        if quality.objective < -math.log(self._objective.transitions.num_pdfs):
            log.warning("the model is worse than a guess; lower the learning rate or max-change")

    def _finalize(self) -> Quality:
        clean, frames = self._batches.for_statistics(), 0
        with measuring_batch_norm(self.network) as needed:
            for batch in clean.epoch(self._seed, self._settings.epochs) if needed else ():
                self._feed(batch)
                frames += batch.labels.size * clean.stride * clean.subsampling
                if frames >= _BATCH_NORM_FRAMES:
                    break
        return self._evaluate()

    def _log_limits(self) -> None:
        optimizer = self._optimizer
        counts = {"global": optimizer.global_max_change_count, **optimizer.max_change_counts}
        shares = [f"{name} {n / optimizer.steps:.1%}" for name, n in counts.items() if n]
        log.info("steps on which max-change acted: %s", ", ".join(shares) or "none")

    def _diverged(self, step: Step, suspect: str = "") -> DivergenceError:
        component = first_exploding_component(
            lambda observe: [self._feed(batch, observe) for batch in step.batches.values()]
        )
        component = component or suspect or next(iter(self._optimizer.max_change_counts), "")
        self._journal.write("diverged", component=component)
        last: Path | None = self._folder.latest()
        return DivergenceError(
            f"training diverged at step {self.progress.step}: its numbers are non-finite or far "
            f"too large. The first component that went wrong is '{component}'. Lower the learning "
            f"rate (learning_rate, now {self._settings.learning_rate:g}), or set or lower "
            f"max_param_change (now {self._settings.max_param_change:g}) and that component's "
            f"max-change. 'nnetbuild train' resumes from the last good checkpoint, {last}",
            component,
        )

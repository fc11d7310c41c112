"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from signal import SIGTERM, SIGUSR1
from typing import Any

import numpy as np
import torch

from nnetbuild.data.batches import Mixing, Step
from nnetbuild.errors import DivergenceError, WorkerError
from nnetbuild.optim.combining import add_over_workers
from nnetbuild.optim.sgd import NaturalGradientSGD
from nnetbuild.parallel.distributed import group_for
from nnetbuild.parallel.distributed import log as worker_log
from nnetbuild.parallel.team import Team
from nnetbuild.progress import progress_bar
from nnetbuild.signals import STOPPED, on_signals
from nnetbuild.train.averaging import ModelAverage
from nnetbuild.train.checkpoints import Progress
from nnetbuild.train.divergence import divergence_error, first_exploding_component, is_hopeless
from nnetbuild.train.feeding import prefetched
from nnetbuild.train.final_model import choose_final_model
from nnetbuild.train.journal import Journal
from nnetbuild.train.objectives.base import Quality
from nnetbuild.train.precision import Precision
from nnetbuild.train.resuming import Run
from nnetbuild.train.schedule import Schedule
from nnetbuild.train.trainee import Trainee
from nnetbuild.train.training_data import TrainingData

log = logging.getLogger(__name__)

_PATIENCE = 10  # Bad steps in a row that end the run.


@dataclass
class _Totals:
    """Sums over the minibatches of a step."""

    objective: torch.Tensor | float = 0  # It stays on its device, so that the host need not wait.
    output_frames: int = 0
    input_frames: int = 0


class Trainer:
    """Takes the steps of a run. Every worker calls `train`, and then the leader calls `finish`."""

    def __init__(self, trainee: Trainee, data: TrainingData, run: Run, team: Team) -> None:
        self._trainee = trainee
        self._network = trainee.network.to(trainee.device).train()
        self._data = data
        self._run = run
        self._settings = run.settings
        self._team = team
        self._precision = Precision(
            run.settings.precision, trainee.device, has_one_shape=not data.objective.is_sequential
        )
        self._group = group_for(trainee.device, team) if team.size > 1 else None

        self._progress = run.resumed_from.progress if run.resumed_from else Progress()
        self._schedule = Schedule(run.settings, data.batches.chunks_per_epoch, self._progress, team)
        self._optimizer = self._make_optimizer()
        self._average = ModelAverage(self._network)
        if run.resumed_from:
            self._restore(run.resumed_from.state)
        trainee.controls.set_dropout(self._schedule.fraction_done)
        journal_path = run.directory.files.training_log if team.leads else None
        self._journal = Journal(journal_path, self._progress, self._optimizer)

        self._hopeless_steps = 0
        self._was_signalled = False  # This worker.
        self._must_stop = False  # Any worker was, and all know it.

    def _make_optimizer(self) -> NaturalGradientSGD:
        settings = self._settings
        if settings.averaging_period and self._team.size == 1:
            log.warning("averaging_period has no effect with one worker")
        return NaturalGradientSGD(
            self._network,
            settings.learning_rate,
            settings.max_param_change,
            momentum=settings.momentum,
            l2_regularize_factor=settings.l2_regularize_factor,
            natural_gradient=settings.natural_gradient,
            component_max_change=settings.component_max_change,
            max_skipped_steps=_PATIENCE,
            process_group=None if self._trains_apart else self._group,
        )

    @property
    def _trains_apart(self) -> bool:
        """Whether workers take their own steps, and average their models now and then."""
        return self._team.size > 1 and self._settings.averaging_period > 0

    # The run.

    def announce(self) -> None:
        """Log the size of the task."""
        log.info(
            "%d parameters, %d utterances and %d held out, %d steps on %s in %s%s",
            self._network.num_parameters,
            len(self._data.training),
            len(self._data.held_out),
            self._schedule.total_steps,
            self._trainee.device,
            self._precision.name,
            f", with {self._team.size} workers" if self._team.size > 1 else "",
        )

    def train(self) -> None:
        """Take all remaining steps. A signal to stop gives a checkpoint and a WorkerError."""
        progress = self._progress
        with (
            on_signals((SIGTERM, SIGUSR1), self._note_signal),
            progress_bar("training", self._schedule.total_steps, progress.step) as advance,
        ):
            if not progress.step:
                self._checkpoint()
            while not self._schedule.is_finished:
                for step in self._rest_of_epoch():
                    objective = self._take_step(step)
                    advance(f"epoch {progress.epoch}, objective {objective:.2f}")
                    self._after_step(step)

    def finish(self) -> None:
        """Leave the final model in the network, and report on it."""
        data = self._data
        name, quality = choose_final_model(self._trainee, self._average, data, self._run)
        self._network.priors = data.objective.priors(quality)
        if data.held_out:
            self._journal.write("final", model=name, **quality.figures())
            log.info("final model (the %s): %s", name, quality)
        else:
            self._journal.write("final", model=name)
        log.info("steps on which max-change acted: %s", self._journal.max_change_summary())
        if quality.objective < -math.log(data.objective.transitions.num_pdfs):
            log.warning("the model is worse than a guess; lower the learning rate or max-change")

    def _note_signal(self, number: int) -> None:
        self._was_signalled = True

    def _rest_of_epoch(self) -> Iterator[Step]:
        progress, mixing = self._progress, self._data.batches.mixing
        if not progress.position:
            progress.epoch_batch = progress.effective_batch
            progress.epoch_lanes, progress.epoch_shards = mixing
        elif progress.epoch_shards is not None:  # A checkpoint of format 1 does not say.
            mixing = Mixing(progress.epoch_lanes, progress.epoch_shards)
        batches = replace(self._data.batches, batch_size=progress.epoch_batch, mixing=mixing)
        division = self._schedule.division(mixing.lanes)
        steps = batches.steps(self._run.seed, progress.epoch, progress.position, division)
        return prefetched(steps) if self._trainee.device.type == "cuda" else steps

    # One step.

    def _take_step(self, step: Step) -> float:
        """Update the model, and return the objective for each output frame, over all workers."""
        self._set_learning_rate()
        totals = self._backpropagate(step)
        # The copy has arrived by the time that the optimizer has waited for the device.
        own_objective = torch.as_tensor(totals.objective).to("cpu", non_blocking=True)
        try:
            self._optimizer.step()
        except DivergenceError as error:
            raise self._diverged(step, suspect=error.component) from None

        objective, output_frames, input_frames, signals = self._team.add_up(
            float(own_objective), totals.output_frames, totals.input_frames, self._was_signalled
        )
        self._must_stop = bool(signals)
        objective_per_frame = objective / max(output_frames, 1)
        self._hopeless_steps = self._hopeless_steps + 1 if is_hopeless(objective_per_frame) else 0
        if self._hopeless_steps >= _PATIENCE:
            raise self._diverged(step)

        self._journal.add_step(objective, int(output_frames))
        self._schedule.advance(step, int(input_frames))
        self._trainee.controls.set_dropout(self._schedule.fraction_done)
        return objective_per_frame

    def _set_learning_rate(self) -> None:
        # As in Kaldi, workers that train apart take larger steps, which the average then undoes.
        factor = self._team.size if self._trains_apart else 1
        self._optimizer.param_groups[0]["lr"] = factor * self._schedule.learning_rate

    def _backpropagate(self, step: Step) -> _Totals:
        """Give the optimizer the gradients of this worker's minibatches."""
        self._optimizer.zero_grad()
        totals = _Totals()
        for number, (part, batch) in enumerate(step.batches.items()):
            if number:
                self._optimizer.accumulate()
            self._seed_dropout(part)
            with self._precision.forward():
                outputs = self._trainee.forward(batch, self._data.batches.shape)
            loss = self._data.objective.loss([output.float() for output in outputs], batch)
            with self._precision.backward():
                loss.total.backward()  # type: ignore[no-untyped-call]
            totals.objective += loss.objective.double()
            totals.output_frames += loss.frames
            totals.input_frames += batch.frames
        return totals

    def _seed_dropout(self, part: int) -> None:
        """Seed each minibatch, so that dropout's masks need no place in a checkpoint."""
        seeds = np.random.SeedSequence([self._run.seed, self._progress.step])
        seed = int(seeds.generate_state(part + 1)[part])
        # torch.manual_seed takes milliseconds, to note the caller for each unused kind of device.
        torch.default_generator.manual_seed(seed)
        if self._trainee.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def _after_step(self, step: Step) -> None:
        """Do what is due: average, log, write a checkpoint, stop."""
        settings = self._settings
        schedule = self._schedule
        ends_epoch = not self._progress.position
        needs_checkpoint = (
            self._must_stop or ends_epoch or schedule.is_due(settings.checkpoint_steps)
        )
        if not self._trains_apart or needs_checkpoint or schedule.is_due(settings.averaging_period):
            self._average_models()
        if needs_checkpoint or schedule.is_due(settings.log_steps):
            self._journal.end_interval()
        if needs_checkpoint:
            is_sound = self._checkpoint()
            if not is_sound and (schedule.is_finished or self._must_stop):
                raise self._diverged(step)
        if self._must_stop and not schedule.is_finished:
            raise WorkerError(
                f"stopped at epoch {self._progress.epoch}, step {self._progress.step}, with a "
                "checkpoint; run the same command to go on",
                STOPPED,
            )

    def _average_models(self) -> None:
        """Bring the workers' models together, and add the result to the average over steps."""
        if self._trains_apart:
            parameters = self._network.parameters()
            trained = [parameter.detach() for parameter in parameters if parameter.requires_grad]
            add_over_workers(trained, self._group, 1 / self._team.size)
        if self._schedule.is_averaging:
            self._average.add()

    def _diverged(self, step: Step, suspect: str = "") -> DivergenceError:
        """Log which component went wrong in a step, and return the error to raise."""
        component = (
            first_exploding_component(self._trainee, step, self._data.batches.shape)
            or suspect
            or next(iter(self._optimizer.max_change_counts), "")
        )
        self._journal.write("diverged", component=component)
        return divergence_error(self._run, self._progress.step, component)

    # Checkpoints.

    def _checkpoint(self) -> bool:
        """Have the leader write a checkpoint, and tell every worker whether it did."""
        if self._team.leads:
            return self._team.from_leader(self._write_checkpoint())
        progress = self._progress
        worker_log.info(
            "worker %d: epoch %d, step %d", self._team.rank, progress.epoch, progress.step
        )
        return self._team.from_leader(False)

    def _write_checkpoint(self) -> bool:
        """Write one, unless the model is ruined: every checkpoint is worth resuming from."""
        progress = self._progress
        if progress.step:
            quality = self._trainee.evaluate(self._data)
            if is_hopeless(quality.objective):
                return False
            self._network.priors = self._data.objective.priors(quality)
            self._record_quality(quality)
        self._network.provenance = {"epoch": progress.epoch, "step": progress.step}
        with self._trainee.controls.thawed():
            self._run.save(self._network, progress, self._state())
        return True

    def _record_quality(self, quality: Quality) -> None:
        """Log a checkpoint's quality, and note the best. With nothing held out, the latest is."""
        progress = self._progress
        is_held_out = bool(self._data.held_out)
        progress.held_out_objective = quality.objective if is_held_out else None
        best = progress.best_objective
        if best is None or not is_held_out or quality.objective > best:
            progress.best_step = progress.step
            progress.best_objective = quality.objective
        if is_held_out:
            self._journal.write("held_out", **quality.figures())
            log.info(
                "epoch %d, step %d of %d: %s",
                progress.epoch,
                progress.step,
                self._schedule.total_steps,
                quality,
            )

    def _state(self) -> dict[str, Any]:
        """Return what `_restore` needs. Rates and limits are left out: the user may lower them."""
        optimizer = self._optimizer.state_dict()
        return {
            "optimizer": {"state": optimizer["state"], "counts": optimizer["counts"]},
            "average": {"count": self._average.count, "means": self._average.means},
        }

    def _restore(self, state: dict[str, Any]) -> None:
        saved = state["optimizer"]
        # JSON has made strings of the parameters' numbers.
        by_parameter = {int(number): values for number, values in saved["state"].items()}
        fresh = self._optimizer.state_dict()
        self._optimizer.load_state_dict(fresh | saved | {"state": by_parameter})
        if self._schedule.is_averaging:
            self._average.restore(**state["average"])
        if self._team.leads:
            self._run.checkpoints.tidy(self._progress)

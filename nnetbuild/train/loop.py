"""The training loop."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.data.chunks import Batch
from nnetbuild.data.masking import Masking
from nnetbuild.errors import DivergenceError
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan import Observer
from nnetbuild.optim.schedule import learning_rate
from nnetbuild.optim.sgd import NaturalGradientSGD
from nnetbuild.progress import progress_bar
from nnetbuild.train.averaging import ModelAverage, measuring_batch_norm
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, Progress
from nnetbuild.train.controls import Controls
from nnetbuild.train.divergence import first_exploding_component, is_hopeless
from nnetbuild.train.examples import Example, Examples, batches_of, hold_out
from nnetbuild.train.feeding import feed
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
    ) -> None:
        self.network = network.to(device).train()
        self.training, self.held_out = hold_out(examples.all, settings.held_out_fraction)
        self._examples, self._folder = examples, folder
        self._settings, self._identity, self._seed = settings, identity, identity["seed"]
        self._controls = controls
        context = network.left_context, network.right_context
        self._batches = batches_of(examples, self.training, settings, context)
        self._objective, self._outputs, self._device = examples.objective, outputs, device
        self._steps_per_epoch = self._batches.batches_per_epoch
        self.total_steps = settings.epochs * self._steps_per_epoch
        self._optimizer = NaturalGradientSGD(
            network,
            settings.learning_rate,
            settings.max_param_change,
            momentum=settings.momentum,
            l2_regularize_factor=settings.l2_regularize_factor,
            natural_gradient=settings.natural_gradient,
            component_max_change=settings.component_max_change,
            max_skipped_steps=_PATIENCE,
        )
        self._average = ModelAverage(network)
        self._hopeless_steps = 0
        self.progress = Progress(effective_batch=settings.minibatch_size)
        if resume:
            self._restore(resume)
        controls.set_dropout(self.progress.step / self.total_steps)
        self._journal = Journal(folder.path.parent / "log.jsonl", self.progress, self._optimizer)

    def train(self) -> None:
        progress, settings = self.progress, self._settings
        if not progress.step:
            self._checkpoint()
        with progress_bar("training", self.total_steps, progress.step) as advance:
            while progress.epoch < settings.epochs:
                for batch in self._batches.epoch(self._seed, progress.epoch, progress.position):
                    objective = self._step(batch)
                    advance(f"epoch {progress.epoch}, objective {objective:.2f}")
                    period = settings.checkpoint_steps
                    due = not progress.position or (period and progress.step % period == 0)
                    if due or progress.step % settings.log_steps == 0:
                        self._journal.end_interval(self._optimizer.param_groups[0]["lr"])
                    if due and not self._checkpoint() and progress.step == self.total_steps:
                        raise self._diverged(batch)

    def _step(self, batch: Batch) -> float:
        progress, settings = self.progress, self._settings
        # Seeding each step means that dropout's masks need no place in a checkpoint.
        torch.manual_seed(np.random.SeedSequence([self._seed, progress.step]).generate_state(1)[0])
        self._optimizer.param_groups[0]["lr"] = learning_rate(
            progress.step,
            self.total_steps,
            settings.learning_rate,
            settings.final_learning_rate or settings.learning_rate / 10,
            settings.warmup_steps,
        )
        self._optimizer.zero_grad()
        loss, objective, labels = self._objective.loss(self._feed(batch), batch)
        loss.backward()  # type: ignore[no-untyped-call]
        try:
            self._optimizer.step()
        except DivergenceError as error:
            raise self._diverged(batch, error.component) from None
        per_frame = objective / max(labels, 1)
        self._hopeless_steps = self._hopeless_steps + 1 if is_hopeless(per_frame) else 0
        if self._hopeless_steps >= _PATIENCE:
            raise self._diverged(batch)

        self._journal.add_step(objective, labels)
        progress.step += 1
        progress.frames += batch.frames
        self._controls.set_dropout(progress.step / self.total_steps)
        progress.epoch, progress.position = divmod(progress.step, self._steps_per_epoch)
        if progress.step > self._last_unaveraged_step:
            self._average.add()
        return per_frame

    @property
    def _last_unaveraged_step(self) -> int:
        return round((1 - self._settings.average_fraction) * self.total_steps)

    def _evaluate(self) -> Quality:
        examples = self.held_out or self.training[:_PROBE_UTTERANCES]
        quality = self._objective.evaluate(self._evaluated(examples))
        self.network.train()
        return quality

    def _evaluated(self, examples: list[Example]) -> Iterator[Evaluated]:
        stride, extra = self._batches.subsampling, self._batches.extra_context
        evaluate = Evaluator(self.network, self._device, stride=stride, extra_context=extra)
        for example in examples:
            (features, labels), utterance = self._examples.load(example), example.utterance
            vectors = self._examples.ivectors.inputs(utterance.id, len(features), utterance.speaker)
            output = torch.from_numpy(evaluate(features, vectors))
            yield Evaluated(output, labels, self._examples.target(example))

    def _feed(self, batch: Batch, observe: Observer | None = None) -> list[torch.Tensor]:
        return feed(self.network, batch, self._batches, self._device, self._outputs, observe)

    def _checkpoint(self) -> bool:
        """Write one, unless the model is ruined: every checkpoint is one worth resuming from."""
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
        if self.progress.step > self._last_unaveraged_step:
            self._average.restore(**checkpoint.state["average"])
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
        clean, frames = replace(self._batches, masking=Masking()), 0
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

    def _diverged(self, batch: Batch, suspect: str = "") -> DivergenceError:
        component = first_exploding_component(lambda observe: self._feed(batch, observe))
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

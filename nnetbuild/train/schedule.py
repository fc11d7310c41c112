"""Where a run stands among its steps, and what follows from that: the rate, and the averaging."""

from nnetbuild.data.batches import Division, Step
from nnetbuild.optim.schedule import learning_rate
from nnetbuild.parallel.team import Team
from nnetbuild.train.checkpoints import Progress
from nnetbuild.train.settings import TrainSettings

_RATE_DECAY = 10  # The first learning rate over the last, unless that is set.


class Schedule:
    """Moves a run's `progress` on, and reads it.

    A run may be resumed with other workers, whose steps take more chunks or fewer. So the schedule
    goes by the data that is done, and not by the steps that were taken.
    """

    def __init__(
        self, settings: TrainSettings, chunks_per_epoch: int, progress: Progress, team: Team
    ) -> None:
        self._settings = settings
        self._chunks_per_epoch = chunks_per_epoch
        self._progress = progress
        self._team = team
        self._step_chunks = settings.minibatch_size * team.size * settings.accumulation
        progress.workers = team.size
        progress.accumulation = settings.accumulation
        progress.effective_batch = self._step_chunks

        self._steps_per_epoch = self._steps_for(chunks_per_epoch)
        self._planned_steps = settings.epochs * self._steps_per_epoch
        self.total_steps = progress.step + self._planned_steps - self._steps_done

    def division(self, lanes: int) -> Division:
        """Return this worker's share of each step. With a lane for each node, it is of its own."""
        team, count = self._team, self._settings.accumulation
        parts = team.size * count
        if lanes == 1 or any(len(ranks) * lanes != team.size for ranks in team.ranks_by_node):
            return Division(self._step_chunks, parts, range(parts)[team.rank * count :][:count])
        node, ranks = next(item for item in enumerate(team.ranks_by_node) if team.rank in item[1])
        # The position is a multiple of the lanes, unless other workers took some of the steps.
        parts_of_node = range((node - self._progress.position) % lanes, parts, lanes)
        local_parts = parts_of_node[ranks.index(team.rank) * count :][:count]
        return Division(self._step_chunks, parts, local_parts, node)

    def advance(self, step: Step, frames: int) -> None:
        """Count a step that was taken, in which all workers together saw so many input frames."""
        progress = self._progress
        progress.step += 1
        progress.frames += frames
        finished_epochs, progress.position = divmod(
            progress.position + step.chunks, self._chunks_per_epoch
        )
        progress.epoch += finished_epochs

    def is_due(self, period: int) -> bool:
        """Return whether something that happens every `period` steps is due. With 0, none is."""
        return period > 0 and self._progress.step % period == 0

    @property
    def is_finished(self) -> bool:
        """Whether all epochs are done."""
        return self._progress.epoch >= self._settings.epochs

    @property
    def fraction_done(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        return self._steps_done / self._planned_steps

    @property
    def is_averaging(self) -> bool:
        """Whether the run is in its last part, whose models are averaged."""
        share_before = 1 - self._settings.average_fraction
        return self._steps_done > round(share_before * self._planned_steps)

    @property
    def learning_rate(self) -> float:
        """The rate of the next step."""
        settings = self._settings
        return learning_rate(
            self._steps_done,
            self._planned_steps,
            settings.learning_rate,
            settings.final_learning_rate or settings.learning_rate / _RATE_DECAY,
            settings.warmup_steps,
        )

    @property
    def _steps_done(self) -> int:
        """The steps that the data so far would have taken with the present workers."""
        left_in_epoch = self._steps_for(self._chunks_per_epoch - self._progress.position)
        return (self._progress.epoch + 1) * self._steps_per_epoch - left_in_epoch

    def _steps_for(self, chunks: int) -> int:
        return -(-chunks // self._step_chunks)

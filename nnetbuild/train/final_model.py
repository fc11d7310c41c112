"""Choosing the final model: the average of the last ones, or the very last."""

from typing import NamedTuple

from nnetbuild.train.averaging import ModelAverage, measuring_batch_norm
from nnetbuild.train.objectives.base import Quality
from nnetbuild.train.resuming import Run
from nnetbuild.train.trainee import Trainee
from nnetbuild.train.training_data import TrainingData

_BATCH_NORM_FRAMES = 50_000


class FinalModel(NamedTuple):
    """Which model was chosen, "average" or "last", and how good it is."""

    name: str
    quality: Quality


def choose_final_model(
    trainee: Trainee, average: ModelAverage, data: TrainingData, run: Run
) -> FinalModel:
    """Leave in the network the average, unless the last model does better on held-out data."""
    _measure_batch_norm(trainee, data, run)
    last = FinalModel("last", trainee.evaluate(data))
    if average.count <= 1:
        return last

    last_state = {name: value.clone() for name, value in trainee.network.state_dict().items()}
    average.swap()
    _measure_batch_norm(trainee, data, run)
    averaged = FinalModel("average", trainee.evaluate(data))
    if not data.held_out or averaged.quality.objective >= last.quality.objective:
        return averaged
    trainee.network.load_state_dict(last_state)
    return last


def _measure_batch_norm(trainee: Trainee, data: TrainingData, run: Run) -> None:
    """Give the network statistics for its present weights, from the start of a further epoch."""
    batches = data.batches.for_statistics()
    with measuring_batch_norm(trainee.network) as has_batch_norm:
        if not has_batch_norm:
            return
        frames = 0
        for batch in batches.epoch(run.seed, run.settings.epochs):
            trainee.forward(batch, batches.shape)
            frames += batch.labels.size * batches.shape.input_stride
            if frames >= _BATCH_NORM_FRAMES:
                break

"""The examples of a run, split into those to train on and those held out, and their minibatches."""

from collections.abc import Sequence
from typing import Any

from nnetbuild.data.batches import Batches, ChunkShape
from nnetbuild.data.buckets import Bucketer
from nnetbuild.data.chunks import Chunker
from nnetbuild.data.held_out import held_out_ids
from nnetbuild.data.masking import Masking
from nnetbuild.nnet.network import Network
from nnetbuild.train.examples import Example, Examples
from nnetbuild.train.settings import TrainSettings

_PROBE_UTTERANCES = 10


class TrainingData:
    """The `training` and `held_out` examples, and the `batches` of the first for a network."""

    def __init__(self, examples: Examples, settings: TrainSettings, network: Network) -> None:
        self.examples = examples
        self.objective = examples.objective
        self._settings = settings
        self.training, self.held_out = _hold_out(examples.all, settings.held_out_fraction)
        self.batches = self.batches_for(network)

    @property
    def for_evaluation(self) -> list[Example]:
        """The held-out examples or, with none, a few others that show whether a model is ruined."""
        return self.held_out or self.training[:_PROBE_UTTERANCES]

    def batches_for(self, network: Network) -> Batches[Any]:
        """Return minibatches of the training examples, with the context that a network needs."""
        settings = self._settings
        utterances = self.examples.pool(self.training)
        shape = self._chunk_shape(network)
        masking = Masking(
            widest_band=settings.frequency_mask,
            longest_gap=settings.time_mask,
            count=settings.mask_count,
            warp=settings.frequency_warp,
            colouring=settings.colouring,
            gain=settings.gain,
            lowest_snr=settings.lowest_snr,
            has_mean=settings.norm_means is False,
        )
        size, mixing = settings.minibatch_size, self.examples.mixing
        if not self.objective.is_sequential:
            return Chunker(utterances, shape, size, masking, mixing)
        return Bucketer(
            utterances, shape, size, masking, mixing, shortest_first=settings.shortest_first
        )

    def _chunk_shape(self, network: Network) -> ChunkShape:
        settings = self._settings
        subsampling = self.objective.subsampling
        # The setting counts input frames, and is rounded up to a whole number of labels.
        labels = -(-settings.chunk_width // (settings.label_stride * subsampling))
        return ChunkShape(
            width=labels * settings.label_stride,
            label_stride=settings.label_stride,
            subsampling=subsampling,
            context=(network.left_context, network.right_context),
            extra_context=(settings.chunk_left_context, settings.chunk_right_context),
        )


def _hold_out(examples: Sequence[Example], fraction: float) -> tuple[list[Example], list[Example]]:
    """Split into training and held-out examples, the same way for every seed.

    Perturbed copies of a held-out utterance are in neither, unless one must stand in for it.
    """
    chosen = held_out_ids([example.utterance for example in examples], fraction)
    training = []
    held_out = {}
    for example in examples:
        utterance = example.utterance
        original = utterance.copy_of or utterance.id
        if original not in chosen:
            training.append(example)
        elif original not in held_out or not utterance.copy_of:
            held_out[original] = example
    return training, list(held_out.values())

"""Running, as one operation, a recurrence that `lstm_pattern` has recognised."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnetbuild.nnet.components.lstm_sequence import delayed, run_lstm
from nnetbuild.nnet.components.lstm_wiring import LstmWiring
from nnetbuild.nnet.components.spliced_product import deferred_affine
from nnetbuild.nnet.frames import Frames, as_tensor, join
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.nodes import ComponentsByName, component_of
from nnetbuild.nnet.plan.lowering import Instruction
from nnetbuild.nnet.plan.lstm_pattern import Columns, LstmPattern
from nnetbuild.nnet.plan.reading import PartReader, sources_of, summands_of
from nnetbuild.nnet.plan.selection import Selection


class _StartedAffine(NamedTuple):
    """An affine layer of the cycle, with all done that does not wait for the cycle."""

    known: Tensor  # The bias and the product with outside inputs: (frames, sequences, dim).
    weight: Tensor  # The columns that multiply the input from inside, detached.
    inputs: list[Tensor]  # For the weight's gradient, this must be given that input's rows.


class LstmCycle:
    """Computes all the frames of an LSTM in one call."""

    def __init__(
        self,
        pattern: LstmPattern,
        needed: Mapping[str, Frames],
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self._pattern = pattern
        self._members = pattern.members
        frames = pattern.frames

        def outside_readers(instruction: Instruction) -> list[PartReader | None]:
            """Return a reader for each part, or None for a part from inside the cycle."""
            readers: list[PartReader | None] = []
            for part, dim in zip(instruction.parts, instruction.dims, strict=True):
                if any(term.node in pattern.values for term in part.all_terms()):
                    readers.append(None)
                else:
                    summands = summands_of(part, frames, availability)
                    readers.append(PartReader(summands, dim, frames, held))
            return readers

        self._affine_readers = outside_readers(self._members.affine)
        self._mask_readers = [reader for reader in outside_readers(self._members.cell) if reader]
        self.sources = sources_of([*self._affine_readers, *self._mask_readers])
        self._exported_frames = {name: Selection(frames, needed[name]) for name in pattern.exports}

    def run(
        self, components: ComponentsByName, values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Return the values that are read outside the cycle. Each is (frames, sequences, dim)."""
        members = self._members
        lstm: Any = component_of(members.cell.node, components)
        truncation: Any = component_of(members.truncation.node, components)
        outside_inputs = self._read(self._affine_readers, values, like)
        masks = self._read(self._mask_readers, values, like)[0] if self._mask_readers else None

        affine = self._start_affine(members.affine, components, outside_inputs, like)
        projection = None
        if members.projection:
            projection = self._start_affine(members.projection, components, [None], like)
        projection_bias = projection.known if projection else None
        is_trained = _needs_gradient([affine.known, projection_bias, masks, lstm.weight])

        wiring = LstmWiring(
            cell=lstm,
            truncation=truncation,
            frames=self._flip_if_backward(as_tensor(self._pattern.frames, like.device)),
            lag=self._pattern.lag,
            feedback=affine.weight,
            projection=projection.weight if projection else None,
            is_trained=is_trained,
        )
        state, output, projected = run_lstm(wiring, affine.known, projection_bias, masks)
        if is_trained:
            recurrent = projected.detach()[..., : affine.weight.shape[1]]
            fed_back = delayed(recurrent, self._pattern.lag)
            affine.inputs.append(fed_back.flatten(0, 1) * truncation.options.scale)
            if projection:
                projection.inputs.append(output.detach().flatten(0, 1))

        results = {}
        for name, columns in self._pattern.exports.items():
            value = self._flip_if_backward(self._take(columns, state, output, projected))
            results[name] = join([self._exported_frames[name].pick(value)])
        return results

    def _flip_if_backward(self, tensor: Tensor) -> Tensor:
        """Convert between the order of time and the order in which the LSTM runs."""
        return tensor.flip(0) if self._pattern.is_backward else tensor

    def _read(
        self, readers: Sequence[PartReader | None], values: Mapping[str, Tensor], like: Tensor
    ) -> list[Tensor | None]:
        """Return what each reader reads, in the order in which the LSTM runs."""
        return [
            self._flip_if_backward(join([reader.read(values, like)])) if reader else None
            for reader in readers
        ]

    def _start_affine(
        self,
        instruction: Instruction,
        components: ComponentsByName,
        outside_inputs: Sequence[Tensor | None],
        like: Tensor,
    ) -> _StartedAffine:
        """Multiply the parts from outside. The one part from inside is None among them."""
        component: Any = component_of(instruction.node, components)
        weight, bias = component.affine_map()
        num_frames = len(self._pattern.frames)
        num_sequences = like.shape[1]
        known, deferred = deferred_affine(
            component, weight, bias, outside_inputs, instruction.dims, num_frames * num_sequences
        )
        inside_weight, inside_inputs = deferred[0]
        known = known.view(num_frames, num_sequences, -1)
        return _StartedAffine(known, inside_weight, inside_inputs)

    def _take(self, columns: Columns, state: Tensor, output: Tensor, projected: Tensor) -> Tensor:
        """Return columns of the projection, or of the cell: its state and then its output."""
        if columns.value != self._members.cell.value:
            return projected[..., columns.first : columns.end]
        cell_dim = state.shape[2]
        if columns.first >= cell_dim:
            return output[..., columns.first - cell_dim : columns.end - cell_dim]
        return torch.cat([state, output], dim=2)[..., columns.first : columns.end]


def _needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )

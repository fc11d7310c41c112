"""Connectionist temporal classification, over characters."""

from collections.abc import Iterable, Sequence

import kaldialign
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch, Span
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.graph.characters import BLANK, Alphabet, collapsed
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality


class Ctc(Objective):
    def __init__(self, alphabet: Alphabet, subsampling: int) -> None:
        self._alphabet, self.subsampling = alphabet, subsampling
        self.transitions = alphabet.transitions()
        self.origin = f"there are {len(alphabet.tokens)} tokens, with the blank and the space"

    def target(self, utterance: Utterance, frames: int) -> Array:
        tokens = np.array(self._alphabet.encode(utterance.transcript), int)
        outputs, repeats = -(-frames // self.subsampling), (tokens[1:] == tokens[:-1]).sum()
        if outputs < len(tokens) + repeats:  # A blank must part a token from its repeat.
            raise InputError(f"its {outputs} output frames are too few for its transcript")
        return tokens

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        loss = _ctc_loss(outputs[0], batch.spans)
        return Loss(loss, -loss.detach(), sum(span.length for span in batch.spans))

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        """The accuracy is that of the characters of greedy decoding."""
        total, frames, errors, tokens = 0.0, 0, 0, 0
        for output, _, target in utterances:
            total -= _ctc_loss(output[:, None], [Span(target, 0, len(output))]).item()
            frames, tokens = frames + len(output), tokens + len(target)
            spelled = collapsed(output.argmax(1).tolist())
            if len(target):
                errors += kaldialign.edit_distance(target.tolist(), spelled)["total"]
        return Quality(total / frames, 1 - errors / max(tokens, 1))

    def save(self, directory: ModelDirectory) -> None:
        self._alphabet.save(directory.files.tokens)


def _ctc_loss(output: Tensor, spans: Sequence[Span]) -> Tensor:
    tokens = np.concatenate([span.target for span in spans])
    return functional.ctc_loss(
        output,
        torch.tensor(tokens, dtype=torch.int64, device=output.device),
        torch.tensor([span.length for span in spans]),
        torch.tensor([len(span.target) for span in spans]),
        blank=BLANK,
        reduction="sum",
    )

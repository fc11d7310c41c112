"""Connectionist temporal classification, over characters."""

from collections.abc import Iterable, Sequence
from typing import Self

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
from nnetbuild.parallel.devices import uploaded
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality
from nnetbuild.train.objectives.sources import (
    Material,
    Sources,
    TrainedModel,
    inherited_subsampling,
    require_transcripts,
)
from nnetbuild.train.settings import TrainSettings

_SUBSAMPLING = 2


class Ctc(Objective):
    """The log probability of a transcript's spelling, summed over all its alignments.

    The accuracy is that of the characters of greedy decoding.
    """

    def __init__(self, alphabet: Alphabet, subsampling: int) -> None:
        self._alphabet = alphabet
        self.subsampling = subsampling
        self.transitions = alphabet.transitions()
        self.origin = f"there are {len(alphabet.tokens)} tokens, with the blank and the space"

    @classmethod
    def recognises(cls, model: TrainedModel) -> bool:
        return model.directory.is_ctc

    @classmethod
    def check_sources(cls, name: str, settings: TrainSettings, sources: Sources) -> None:
        super().check_sources(name, settings, sources)
        if sources.ali:
            raise InputError("CTC takes no alignments; drop --ali")

    @classmethod
    def make(cls, settings: TrainSettings, sources: Sources, material: Material) -> Self:
        corpus = material.corpus
        require_transcripts(corpus)
        wanted = settings.frame_subsampling_factor
        if sources.trained:
            directory = sources.trained.directory
            return cls(directory.read_alphabet(), inherited_subsampling(directory, wanted))
        words = {word for utterance in corpus.utterances for word in utterance.words or ()}
        return cls(Alphabet.of(words), wanted or _SUBSAMPLING)

    def target(self, utterance: Utterance, frames: int) -> Array:
        tokens = np.array(self._alphabet.encode(utterance.transcript), int)
        output_frames = -(-frames // self.subsampling)
        repeats = (tokens[1:] == tokens[:-1]).sum()  # A blank must part a token from its repeat.
        if output_frames < len(tokens) + repeats:
            raise InputError(f"its {output_frames} output frames are too few for its transcript")
        return tokens

    def save(self, directory: ModelDirectory) -> None:
        self._alphabet.save(directory.files.tokens)

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        loss = _ctc_loss(outputs[0], batch.spans)
        return Loss(loss, -loss.detach(), frames=sum(span.length for span in batch.spans))

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        total = 0.0
        frames = 0
        errors = 0
        tokens = 0
        for output, _, target in utterances:
            total -= _ctc_loss(output[:, None], [Span(target, 0, len(output))]).item()
            frames += len(output)
            tokens += len(target)
            if len(target):
                spelled = collapsed(output.argmax(1).tolist())
                errors += kaldialign.edit_distance(target.tolist(), spelled)["total"]
        return Quality(total / frames, accuracy=1 - errors / max(tokens, 1))


def _ctc_loss(output: Tensor, spans: Sequence[Span]) -> Tensor:
    """Return the summed loss of log probabilities of shape (frames, utterances, tokens)."""
    tokens = np.concatenate([span.target for span in spans])
    return functional.ctc_loss(
        output,
        targets=uploaded(tokens.astype(np.int64), output.device),
        input_lengths=torch.tensor([span.length for span in spans]),
        target_lengths=torch.tensor([len(span.target) for span in spans]),
        blank=BLANK,
        reduction="sum",
    )

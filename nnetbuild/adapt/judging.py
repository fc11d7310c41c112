"""Scoring a model directory on the held-out utterances, as `transcribe` would hear them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nnetbuild.adapt.material import spoken
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import located
from nnetbuild.progress import tracked
from nnetbuild.recognize.transcription import Transcriber
from nnetbuild.search.scoring import Score, score
from nnetbuild.search.settings import ScoreSettings


@dataclass(frozen=True)
class Judge:
    """The held-out utterances, whose transcripts are spelled as the model spells."""

    utterances: Sequence[Utterance]
    settings: ScoreSettings
    device: torch.device

    def __call__(self, model: Path) -> Score:
        """Return the errors that a model directory makes."""
        transcriber = Transcriber(model, device=str(self.device))
        reader = AudioReader()
        heard = {}
        for utterance in tracked(self.utterances, "scoring", len(self.utterances)):
            assert utterance.audio
            with located(utterance.place, utterance.subject):
                words = transcriber.words_in(utterance.audio, reader)
            heard[utterance.id] = spoken(word.word for word in words)
        said = {utterance.id: spoken(utterance.transcript) for utterance in self.utterances}
        return score(said, heard, self.settings)

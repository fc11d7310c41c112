"""Normalizing text for a model: references to score against, and a language model's text."""

from dataclasses import replace
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.text.normalization import Normalizer
from nnetbuild.text.settings import TextSettings


def normalizer_at(path: Path | None, settings: TextSettings) -> Normalizer | None:
    """As `normalizer_of`, for a model directory that a user names, and its own graph."""
    if path is None:
        return normalizer_of(None, None, settings)
    if not settings.applies(by_default=True):
        raise InputError("--model does not apply with --normalize false")
    model = ModelDirectory.find(path)
    return normalizer_of(
        model, GraphDirectory(model.files.graph), replace(settings, normalize=True)
    )


def normalizer_of(
    model: ModelDirectory | None, graph: GraphDirectory | None, settings: TextSettings
) -> Normalizer | None:
    """Return what matches text to a graph's words, or None if text is to stay as it is."""
    stored = model.read_text_rules() if model else None
    if not settings.applies(by_default=stored is not None):
        return None
    words = set(stored.further_words if stored else ())
    if graph:
        words.update(graph.read_words().values())
    elif model and model.is_ctc and not stored:
        words.update(model.read_alphabet().tokens)  # They show the letter case.
    return Normalizer.of(words, stored, settings.language)

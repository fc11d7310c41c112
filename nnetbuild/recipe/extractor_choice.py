"""Whether a recipe makes its own i-vectors, and with which extractor."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, located
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.extractor import extractor_of
from nnetbuild.nnet.files.sources import Assembly
from nnetbuild.nnet.further_inputs import ivector_dim
from nnetbuild.recipe.settings import Recipe
from nnetbuild.settings import changed_values, checked_values
from nnetbuild.train.ivector.settings import ExtractorSettings


class ExtractorChoice(NamedTuple):
    """The extractor that a recipe needs."""

    settings: ExtractorSettings  # With the network's dimension.
    inherited: Path | None = None  # That of the trained model which the network starts from.


def choose_extractor(recipe: Recipe, trial: Assembly | None) -> ExtractorChoice | None:
    """Return the extractor for a trial of the recipe's network, or None if it needs none."""
    if recipe.train_ivectors.table:
        return None
    with located(recipe.net):
        if not trial:
            _refuse_settings(recipe, "the network's inputs are not known before training")
            return None
        dim = ivector_dim(trial.network, given=False)
        if not dim:
            _refuse_settings(recipe, "the network reads no input 'ivector'")
            return None
        if trial.model and ivector_dim(trial.model, given=False):
            _refuse_settings(recipe, "a trained model works only with its own extractor")
            return ExtractorChoice(recipe.extractor, _extractor_of_model(recipe.net))
        size = checked_values(ExtractorSettings, {"ivector_dim": dim})
    return ExtractorChoice(replace(recipe.extractor, **size))


def _refuse_settings(recipe: Recipe, reason: str) -> None:
    if changed_values(recipe.extractor):
        raise InputError(f"{reason}, so 'extractor' does not apply")


def _extractor_of_model(model: Path) -> Path:
    directory = ModelDirectory.find(model)
    extractor = extractor_of(directory)
    if not extractor:
        raise InputError(
            "this model takes i-vectors, and works only with the extractor that it was trained "
            f"with; copy that to {directory.files.extractor}, or give train_ivectors and "
            "test_ivectors"
        )
    return extractor.root

"""Finding now the mistakes in a recipe that would otherwise stop it minutes or hours later."""

import os
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.nnet.files.sources import Assembly, assemble
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recipe.stage_inputs import source_file
from nnetbuild.recognize.rescoring import find_grammar

_TRIAL_SIZES = ({"feat_dim": 40, "num_targets": 140}, {"feat_dim": 41, "num_targets": 141})


def check_inputs(recipe: Recipe, test: Corpus, *, allow_pipes: bool) -> None:
    """Raise an InputError for a missing file, or for files that do not suit the recipe."""
    for path in _needed_files(recipe):
        if not path.is_file():
            raise InputError("there is no such file", path)
    if recipe.data.ali and recipe.train.objective == "lfmmi":
        topology = ModelDirectory.at(recipe.data.ali).read_transitions().topology
        if not topology.has_self_loop_classes:
            raise InputError(
                "for LF-MMI, data.ali and data.graph must be a chain model's", recipe.data.ali
            )
    if recipe.data.rescore_lm and recipe.data.graph:
        find_grammar(None, GraphDirectory(recipe.data.graph))
    if not test.has_features:
        check_source_files(test)
    for options in (recipe.train_ivectors, recipe.test_ivectors):
        Ivectors(options, allow_pipes=allow_pipes)


def check_source_files(corpus: Corpus) -> None:
    """Raise an InputError unless the audio files or archives that a corpus names exist."""
    checked = set()
    for utterance in corpus.utterances:
        file = source_file(utterance)
        if file and file not in checked and not os.path.exists(file):
            raise InputError(f"{utterance.subject}: there is no file {file}", utterance.place)
        checked.add(file)


def _needed_files(recipe: Recipe) -> list[Path]:
    data = recipe.data
    needed = [data.lexicon, data.lm]
    if data.ali and data.graph:
        model = ModelDirectory.at(data.ali).model_file
        needed = [model, *GraphDirectory(data.graph).required_files()]
    return [path for path in (*recipe.nets, *needed, data.rescore_lm, data.text_rules) if path]


def trial_network(recipe: Recipe) -> Assembly | None:
    """Return the network at made-up sizes, without weights, or None if it needs the true ones.

    Raises InputError if it can never be built.
    """
    # The true sizes are not known yet, but a mistake that two sizes give alike is real.
    mistakes = []
    for sizes in (*_TRIAL_SIZES, _TRIAL_SIZES[0] | {"feat_dim": recipe.features.dim}):
        try:
            return assemble(recipe.nets, sizes, allocate=False, allow_missing=True)
        except InputError as error:
            mistakes.append(error)
    if str(mistakes[0]) == str(mistakes[1]):
        raise mistakes[0]
    return None

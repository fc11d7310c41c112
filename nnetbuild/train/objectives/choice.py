"""Choosing the objective from the table, and having it check its sources and make itself."""

from dataclasses import replace
from pkgutil import resolve_name

from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.sources import Material, Sources, TrainedModel
from nnetbuild.train.objectives.table import DEFAULT_OBJECTIVE, OBJECTIVES
from nnetbuild.train.settings import FINE_TUNING_RATE, USUAL_RATE, TrainSettings


def completed_settings(settings: TrainSettings, sources: Sources) -> TrainSettings:
    """Return the settings with the objective and its defaults, having checked its sources."""
    trained = sources.trained
    inherited = _objective_of(trained) if trained else DEFAULT_OBJECTIVE
    name = settings.objective or inherited
    objective_class = _class_named(name)
    if trained and name != inherited and not objective_class.continues_any_model:
        raise InputError(
            f"this is a model for {inherited}; to train it with {name}, give --replace-output",
            trained.directory.root,
        )
    objective_class.check_sources(name, settings, sources)
    if settings.numerators == "alignments" and not sources.ali:
        raise InputError("numerators=alignments needs --ali")
    rate = settings.learning_rate or (FINE_TUNING_RATE if trained else USUAL_RATE)
    settings = replace(settings, objective=name, learning_rate=rate)
    return objective_class.with_defaults(settings, sources)


def make_objective(
    settings: TrainSettings, sources: Sources, corpus: Corpus, team: Team, kept: KeptWork
) -> Objective:
    """Return the objective of settings that `completed_settings` gave."""
    assert settings.objective
    alignments = Alignments(sources.ali, corpus, kept) if sources.ali else None
    material = Material(corpus, alignments, team, kept)
    return _class_named(settings.objective).make(settings, sources, material)


def _class_named(name: str) -> type[Objective]:
    objective_class: type[Objective] = resolve_name(OBJECTIVES[name].class_path)
    return objective_class


def _objective_of(model: TrainedModel) -> str:
    """Return the name of the objective that a model was trained for."""
    names = (name for name in reversed(OBJECTIVES) if _class_named(name).recognises(model))
    return next(names, DEFAULT_OBJECTIVE)

"""The commands `gmm`, `tree` and `train`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from nnetbuild.cli.arguments import feature_options_of, given, settings_from, variables_of
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.features.options import FeatureOptions
from nnetbuild.graph.lang import Lang
from nnetbuild.io.yaml_settings import read_values, read_yaml, section_of
from nnetbuild.model_dir.directory import model_file_in
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.parallel.team import ALONE, Team
from nnetbuild.recipe.settings import Recipe, anchor_ivectors
from nnetbuild.train.gmm import train_gmm
from nnetbuild.train.job import TrainJob, train
from nnetbuild.train.settings import GmmSettings, TrainSettings, TreeSettings
from nnetbuild.train.trees import build_tree


def run_gmm(arguments: Namespace) -> None:
    """Train a monophone GMM."""
    use_threads(arguments.threads)
    settings = settings_from(arguments, GmmSettings)
    corpus = _corpus_with_features(arguments)
    team = ALONE.on_cores(arguments.threads)
    train_gmm(corpus, Lang(arguments.lang), arguments.dir, settings, arguments.seed or 0, team)


def run_tree(arguments: Namespace, team: Team) -> None:
    """Build a tree, and convert alignments to it."""
    use_threads(arguments.threads)
    settings = settings_from(arguments, TreeSettings)
    corpus = _corpus_with_features(arguments)
    build_tree(corpus, Lang(arguments.lang), arguments.ali, arguments.dir, settings, team)


def run_train(arguments: Namespace, team: Team) -> None:
    """Train a network. An option on the command line takes the place of one in `--config`."""
    stored = _read_config(arguments.config) if arguments.config else {"train": {}}
    for name in ("seed", "device", "threads"):
        if getattr(arguments, name) is None:
            setattr(arguments, name, stored.get(name))
    with located(arguments.config or "nnetbuild train"):
        settings = TrainSettings(**(stored["train"] | given(arguments, TrainSettings)))
        ivector_values = given(arguments, IvectorOptions) or stored.get("train_ivectors", {})
        ivectors = IvectorOptions(**ivector_values)
        features = feature_options_of(arguments)
        if not features and "features" in stored and not _read_data(arguments).has_features:
            features = FeatureOptions(**stored["features"])
    use_threads(arguments.threads)
    job = TrainJob(
        net=model_file_in(arguments.net[0]),
        configs=tuple(arguments.net[1:]),
        ivectors=ivectors,
        data=arguments.data,
        ali=arguments.ali,
        lang=arguments.lang,
        directory=arguments.dir,
        settings=settings,
        device=choose_device(arguments.device or "auto", team),
        seed=arguments.seed or 0,
        features=features,
        variables=variables_of(arguments),
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    train(job, team.on_cores(arguments.threads))


def _read_data(arguments: Namespace) -> Corpus:
    return read_corpus(arguments.data, allow_pipes=arguments.allow_pipes)


def _corpus_with_features(arguments: Namespace) -> Corpus:
    corpus = _read_data(arguments)
    if not corpus.has_features:
        raise InputError("there is no feats.scp; run 'nnetbuild features' first", arguments.data)
    return corpus


def _read_config(path: Path) -> dict[str, Any]:
    """Return the values in a file of training settings, or in a recipe, as a recipe has them."""
    document = read_yaml(path)
    if section_of(document, "train") is None:
        return {"train": read_values(TrainSettings, document, path, {})}
    values = read_values(Recipe, document, path, {})
    anchor_ivectors(values, path, {})
    return values

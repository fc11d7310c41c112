"""The `features` command."""

from argparse import Namespace

from nnetbuild.cli.arguments import feature_options_of, settings_from
from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.options import USUAL_FEATURES, Perturbation
from nnetbuild.parallel.team import Team


def run_features(arguments: Namespace, team: Team) -> None:
    """Write a data directory of features: 40 filterbanks, unless a config says otherwise."""
    options = feature_options_of(arguments) or USUAL_FEATURES
    perturbation = settings_from(arguments, Perturbation)
    corpus = read_corpus(
        arguments.data,
        prefer_audio=True,
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    seed = arguments.seed or 0
    extract_features(
        corpus, arguments.dir, options, team, perturbation, seed, compress=arguments.compress
    )

"""The `ivector-extractor` and `ivectors` commands."""

from argparse import Namespace
from dataclasses import replace

from threadpoolctl import threadpool_limits

from nnetbuild.cli.arguments import feature_options_of, given, settings_from
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.features.ivector.extraction import IvectorJob, extract_ivectors
from nnetbuild.features.ivector.online import OnlineExtractor
from nnetbuild.features.ivector.options import IvectorTableOptions, OnlineIvectorOptions
from nnetbuild.features.online_cmvn import OnlineCmvnOptions
from nnetbuild.features.options import USUAL_FEATURES, FeatureOptions
from nnetbuild.features.recorded import compare_options, recorded_options
from nnetbuild.io.atomic import owned_directory
from nnetbuild.model_dir.extractor import ExtractorDirectory, find_extractor
from nnetbuild.parallel.team import Team
from nnetbuild.train.ivector.settings import ExtractorSettings
from nnetbuild.train.ivector.training import train_extractor


def run_ivector_extractor(arguments: Namespace) -> None:
    """Train an extractor. Audio gets 40 filterbanks, unless a config says otherwise."""
    settings = settings_from(arguments, ExtractorSettings)
    cmvn_file = arguments.online_cmvn_config
    cmvn = OnlineCmvnOptions.read(cmvn_file) if cmvn_file else None
    corpus, features = _corpus_and_features(arguments)
    if not corpus.has_features:
        features = features or USUAL_FEATURES
    directory = ExtractorDirectory(arguments.dir)
    directory.refuse_to_replace()
    with owned_directory(directory.root), threadpool_limits(arguments.threads, user_api="blas"):
        seed = arguments.seed or 0
        extractor = train_extractor(corpus, settings, features=features, cmvn=cmvn, seed=seed)
        directory.write(extractor, features or recorded_options(corpus.path))


def run_ivectors(arguments: Namespace, team: Team) -> None:
    """Write a directory of online i-vectors."""
    directory, model = find_extractor(arguments.extractor)
    extractor = directory.read()
    if model and (pitch := model.read_pitch_options()):
        extractor = directory.read_for_features(extractor.front_end.feature_dim + pitch.dim)
    corpus, features = _corpus_and_features(arguments)
    if corpus.has_features:
        of_data = recorded_options(corpus.path)
        if of_data and directory.feature_options_file:
            compare_options(of_data, directory.feature_options_file)
    elif model and not features:
        features = model.read_feature_options(extractor.front_end.feature_dim)
    else:
        features = features or directory.read_feature_options()
    if not (arguments.dir.exists() and arguments.dir.samefile(directory.root)):
        ExtractorDirectory(arguments.dir).refuse_to_replace()  # Its final.ie.id would change.
    options = replace(directory.read_options(), **given(arguments, OnlineIvectorOptions))
    job = IvectorJob(
        online=OnlineExtractor(extractor, options),
        extractor_id=directory.read_id(),
        features=features,
        table=settings_from(arguments, IvectorTableOptions),
    )
    extract_ivectors(corpus, arguments.dir, job, team)


def _corpus_and_features(arguments: Namespace) -> tuple[Corpus, FeatureOptions | None]:
    """Return the corpus, and the options in a feature config, which asks for its audio."""
    features = feature_options_of(arguments)
    corpus = read_corpus(
        arguments.data,
        prefer_audio=features is not None,
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    return corpus, features

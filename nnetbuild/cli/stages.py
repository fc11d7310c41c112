"""Each stage of a recipe, as a command of its own."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from nnetbuild.cli.arguments import given, variables_of
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.errors import InputError, located
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.graph.hclg import make_graph
from nnetbuild.graph.lang import Lang, prepare_lang
from nnetbuild.graph.settings import GraphSettings, LangSettings
from nnetbuild.io.yaml_settings import read_values, read_yaml, section_of
from nnetbuild.nnet.files.sources import folder_of
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.recipe.settings import GmmSettings, Recipe, anchor_ivectors
from nnetbuild.recognize.aligned_times import TimeFormats
from nnetbuild.recognize.alignment import align, model_input_dim
from nnetbuild.recognize.decoding import DecodeJob, decode, with_features
from nnetbuild.search.settings import OutputSettings, ScoreSettings, SearchSettings
from nnetbuild.train.gmm import train_gmm
from nnetbuild.train.job import TrainJob, train
from nnetbuild.train.settings import TrainSettings, TreeSettings
from nnetbuild.train.trees import build_tree


def _start(arguments: Namespace) -> torch.device:
    use_threads(arguments.threads)
    return choose_device(arguments.device or "auto")


def _feature_options(arguments: Namespace) -> FeatureOptions | None:
    if arguments.fbank_config and arguments.mfcc_config:
        raise InputError("give --fbank-config or --mfcc-config, not both")
    if arguments.mfcc_config:
        return FeatureOptions.read(arguments.mfcc_config, "mfcc")
    return FeatureOptions.read(arguments.fbank_config, "fbank") if arguments.fbank_config else None


def _featured_corpus(path: Path) -> Corpus:
    corpus = read_corpus(path)
    if not corpus.has_features:
        raise InputError("there is no feats.scp; run 'nnetbuild features' first", path)
    return corpus


def run_features(arguments: Namespace) -> None:
    options = _feature_options(arguments) or FeatureOptions(num_mel_bins=40)
    perturbation = Perturbation(**given(arguments, Perturbation))
    corpus = read_corpus(arguments.data, prefer_audio=True)
    extract_features(corpus, arguments.dir, options, perturbation, arguments.seed or 0)


def run_lang(arguments: Namespace) -> None:
    settings = LangSettings(**given(arguments, LangSettings))
    prepare_lang(arguments.lexicon, arguments.lm, arguments.dir, settings)


def run_gmm(arguments: Namespace) -> None:
    use_threads(arguments.threads)
    settings = GmmSettings(**given(arguments, GmmSettings))
    corpus, lang = _featured_corpus(arguments.data), Lang(arguments.lang)
    train_gmm(corpus, lang, arguments.dir, settings, arguments.seed or 0)


def run_align(arguments: Namespace) -> None:
    device = _start(arguments)
    lang, ivectors = Lang(arguments.lang), IvectorOptions(**given(arguments, IvectorOptions))
    model, formats = arguments.model, TimeFormats(arguments.ctm, arguments.textgrid)
    dim = model_input_dim(model)
    with with_features(arguments.data, None, folder_of(model), dim) as corpus:
        align(corpus, lang, model, arguments.dir, device, ivectors, formats)


def run_tree(arguments: Namespace) -> None:
    use_threads(arguments.threads)
    settings = TreeSettings(**given(arguments, TreeSettings))
    corpus, lang = _featured_corpus(arguments.data), Lang(arguments.lang)
    build_tree(corpus, lang, arguments.ali, arguments.dir, settings)


def _stored_training(path: Path) -> dict[str, Any]:
    """A file of training settings, or a recipe, in the shape of a recipe."""
    document = read_yaml(path)
    if section_of(document, "train") is None:
        return {"train": read_values(TrainSettings, document, path, {})}
    values = read_values(Recipe, document, path, {})
    anchor_ivectors(values, path, {})
    return values


def run_train(arguments: Namespace) -> None:
    stored = _stored_training(arguments.config) if arguments.config else {"train": {}}
    for name in ("seed", "device", "threads"):
        if getattr(arguments, name) is None:
            setattr(arguments, name, stored.get(name))
    with located(arguments.config or "nnetbuild train"):
        settings = TrainSettings(**stored["train"] | given(arguments, TrainSettings))
        ivectors = IvectorOptions(
            **given(arguments, IvectorOptions) or stored.get("train_ivectors", {})
        )
        features = _feature_options(arguments)
        if not features and "features" in stored and not read_corpus(arguments.data).has_features:
            features = FeatureOptions(**stored["features"])
    job = TrainJob(
        net=arguments.net[0],
        configs=tuple(arguments.net[1:]),
        ivectors=ivectors,
        data=arguments.data,
        ali=arguments.ali,
        lang=arguments.lang,
        directory=arguments.dir,
        settings=settings,
        device=_start(arguments),
        seed=arguments.seed or 0,
        features=features,
        variables=variables_of(arguments),
    )
    train(job)


def run_graph(arguments: Namespace) -> None:
    settings = GraphSettings(**given(arguments, GraphSettings))
    make_graph(Lang(arguments.lang), arguments.model, arguments.dir, settings)


def run_decode(arguments: Namespace) -> None:
    job = DecodeJob(
        model=arguments.model,
        graph=arguments.graph,
        data=arguments.data,
        directory=arguments.dir,
        device=_start(arguments),
        search=given(arguments, SearchSettings),
        outputs=OutputSettings(**given(arguments, OutputSettings)),
        scoring=ScoreSettings(**given(arguments, ScoreSettings)),
        features=_feature_options(arguments),
        ivectors=IvectorOptions(**given(arguments, IvectorOptions)),
    )
    if score := decode(job):
        print(score)

"""The stages of a recipe, from audio to a word error rate.

A stage's `settings` and `inputs` make its fingerprint. So that old work stays up to date, settings
are those that differ from their defaults, and a new one is left out while it is unused.
"""

import logging
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.data.size import is_large
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.features.recorded import recorded_options
from nnetbuild.graph.lang import Lang, lexicon_files
from nnetbuild.graph.lang_making import prepare_lang
from nnetbuild.io.text import read_text
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.extractor import ExtractorDirectory, extractor_of
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.parallel.devices import choose_device
from nnetbuild.parallel.team import Team
from nnetbuild.recipe.checks import check_inputs, trial_network
from nnetbuild.recipe.corpus_outline import CorpusOutline
from nnetbuild.recipe.extractor_choice import choose_extractor
from nnetbuild.recipe.lexicon_choice import LexiconChoice
from nnetbuild.recipe.runner import Stage
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recipe.stage_inputs import (
    config_content,
    files_of_alignments,
    files_of_net,
    ivector_settings,
)
from nnetbuild.recognize.alignment import AlignJob, align
from nnetbuild.recognize.decoding import DecodeJob, decode
from nnetbuild.recognize.graph_making import make_graph
from nnetbuild.recognize.rescoring import Rescoring, find_grammar
from nnetbuild.search.settings import OutputSettings
from nnetbuild.settings import changed_values
from nnetbuild.text.rules import TextRules
from nnetbuild.train.gmm import train_gmm
from nnetbuild.train.ivector.for_network import extract_for_training
from nnetbuild.train.ivector.training import train_extractor
from nnetbuild.train.job import HELD_OUT_FILE, TrainJob, train
from nnetbuild.train.pronunciations import count_pronunciations
from nnetbuild.train.trees import build_tree

log = logging.getLogger(__name__)

_BOOKKEEPING = ("checkpoint_steps", "keep_checkpoints", "log_steps")  # No effect on the model.


class Stages:
    """A recipe's stages in the work directory `work`. Making this checks the recipe's inputs."""

    def __init__(
        self, recipe: Recipe, training: CorpusOutline, work: Path, team: Team, *, allow_pipes: bool
    ) -> None:
        self._recipe = recipe
        self._team = team
        self._allow_pipes = allow_pipes
        self._device = choose_device(recipe.device, team)

        data = recipe.data
        self._training_data = training
        test = read_corpus(data.test, allow_pipes=allow_pipes)
        self._test_data = CorpusOutline.of(test)
        self._perturbation = self._usable_perturbation()
        check_inputs(recipe, test, allow_pipes=allow_pipes)
        self._extractor_choice = choice = choose_extractor(recipe, trial_network(recipe))

        # Where each stage's result is: in the work directory, or among the user's own files.
        self._features = data.train if self._training_data.has_features else work / "features"
        self._lang = work / "lang"
        self._lexicon = LexiconChoice(recipe, self._training_data, self._lang)
        self._gmm = work / "gmm"
        self._ali = data.ali or work / "ali"
        self._tree = work / "tree"
        self._graph_lang = work / "lang_estimated" if recipe.estimate_pronunciations else self._lang
        self._inherited_extractor = choice.inherited if choice else None
        self._extractor = ExtractorDirectory(self._inherited_extractor or work / "extractor")
        self._ivectors = work / "ivectors"
        self._trained = ModelDirectory.at(work / "train")
        self._graph = data.graph or work / "graph"
        self._model = ModelDirectory.at(work / "model")
        self._decoded = work / "decode"
        self._rescored = work / "decode_rescored"

    def in_order(self) -> list[Stage]:
        """Return every stage, needed or not. A new one gets no number, and is chosen by name."""
        return [
            self._features_stage(),
            self._lang_stage(),
            self._gmm_stage(),
            self._align_stage(),
            self._pronunciations_stage(),
            self._tree_stage(),
            self._extractor_stage(),
            self._ivectors_stage(),
            self._train_stage(),
            self._graph_stage(),
            self._model_stage(),
            self._decode_stage(),
            self._rescore_stage(),
        ]

    def _features_stage(self) -> Stage:
        options, seed = self._recipe.features, self._recipe.seed
        compress = self._recipe.compress_features

        def run() -> None:
            corpus = read_corpus(self._recipe.data.train, allow_pipes=self._allow_pipes)
            compresses = is_large(corpus) if compress is None else compress
            extract_features(
                corpus,
                self._features,
                options,
                self._team,
                self._perturbation,
                seed,
                compress=compresses,
            )

        return Stage(
            name="features",
            number=0,
            output="features",
            run=run,
            settings=[
                changed_values(options),
                changed_values(self._perturbation),
                seed if self._perturbation.volume else None,
                *([] if compress is None else ["compressed" if compress else "uncompressed"]),
            ],
            inputs=lambda: self._training_data.files,
            replaced_by=self._features / "feats.scp" if self._training_data.has_features else None,
        )

    def _lang_stage(self) -> Stage:
        data, settings = self._recipe.data, self._recipe.lang

        def run() -> None:
            self._lexicon.make()
            prepare_lang(self._lexicon.path, data.lm, self._lang, settings)

        return Stage(
            name="lang",
            number=1,
            output="lang",
            run=run,
            settings=self._lexicon.with_dependencies(changed_values(settings)),
            inputs=lambda: [path for path in (data.lexicon, data.lm) if path],
            replaced_by=data.graph,
        )

    def _gmm_stage(self) -> Stage:
        settings, seed = self._recipe.gmm, self._recipe.seed

        def run() -> None:
            corpus = self._read_features()
            train_gmm(corpus, Lang(self._lang), self._gmm, settings, seed, self._team)

        return Stage(
            name="gmm",
            number=2,
            output="gmm",
            run=run,
            settings=[changed_values(settings), seed],
            inputs=lambda: [*self._feature_files(), *lexicon_files(self._lang)],
            replaced_by=self._recipe.data.ali,
            needed=self._recipe.has_alignments,
        )

    def _align_stage(self) -> Stage:
        job = AlignJob(
            model=self._gmm,
            lang=self._lang,
            data=self._features,
            directory=self._ali,
            device=self._device,
            allow_pipes=self._allow_pipes,
        )
        return Stage(
            name="align",
            number=3,
            output="ali",
            run=lambda: align(job, self._team),
            settings=None,
            inputs=lambda: [*self._feature_files(), self._gmm, *lexicon_files(self._lang)],
            replaced_by=self._recipe.data.ali,
            needed=self._recipe.has_alignments,
        )

    def _pronunciations_stage(self) -> Stage:
        data, settings = self._recipe.data, self._recipe.lang

        def run() -> None:
            counts = count_pronunciations(self._read_features(), Lang(self._lang), self._ali)
            prepare_lang(self._lexicon.path, data.lm, self._graph_lang, settings, counts)

        return Stage(
            name="pronunciations",
            output="lang_estimated",
            run=run,
            settings=changed_values(settings),
            inputs=lambda: [*self._feature_files(), self._ali, self._lang],
            needed=self._recipe.estimate_pronunciations,
        )

    def _tree_stage(self) -> Stage:
        recipe = self._recipe
        settings = recipe.tree
        if recipe.train.objective == "lfmmi":
            factor = settings.frame_subsampling_factor or recipe.train.frame_subsampling_factor
            settings = replace(settings, topology="chain", frame_subsampling_factor=factor)

        def run() -> None:
            corpus = self._read_features()
            build_tree(corpus, Lang(self._lang), self._ali, self._tree, settings, self._team)

        return Stage(
            name="tree",
            number=4,
            output="tree",
            run=run,
            settings=changed_values(settings),
            inputs=lambda: [*self._feature_files(), self._ali, self._lang / "phones"],
            needed=recipe.builds_tree,
        )

    def _extractor_stage(self) -> Stage:
        choice, seed = self._extractor_choice, self._recipe.seed
        settings = choice.settings if choice else self._recipe.extractor

        def run() -> None:
            corpus = self._read_features()
            extractor = train_extractor(corpus, settings, seed=seed)
            self._extractor.write(extractor, recorded_options(corpus.path))

        return Stage(
            name="extractor",
            output="extractor",
            run=run,
            settings=[changed_values(settings), seed],
            inputs=self._feature_files,
            replaced_by=self._inherited_extractor,
            needed=choice is not None,
        )

    def _ivectors_stage(self) -> Stage:
        def run() -> None:
            extract_for_training(self._read_features(), self._extractor, self._ivectors, self._team)

        return Stage(
            name="ivectors",
            output="ivectors",
            run=run,
            settings=None,
            inputs=lambda: [*self._feature_files(), self._extractor.root],
            needed=self._extractor_choice is not None,
        )

    def _train_stage(self) -> Stage:
        recipe = self._recipe
        ali = self._tree if recipe.builds_tree else self._ali
        uses_lang = recipe.train.objective == "lfmmi" and not recipe.data.ali
        job = TrainJob(
            net=recipe.nets[0],
            configs=tuple(recipe.nets[1:]),
            ivectors=self._training_ivectors,
            extractor=self._extractor.root if self._extractor_choice else None,
            data=self._features,
            ali=ali if recipe.has_alignments else None,
            lang=self._lang if uses_lang else None,
            directory=self._trained.root,
            settings=recipe.train,
            device=self._device,
            seed=recipe.seed,
            allow_pipes=self._allow_pipes,
        )

        def inputs() -> list[Path | str]:
            files = self._feature_files()
            for net in recipe.nets:
                files += files_of_net(net)
            if job.ali:
                files += files_of_alignments(job.ali)
            if job.lang:
                files += lexicon_files(job.lang)
            if job.extractor:
                return [*files, job.extractor, self._ivectors]
            return [*files, *self._ivector_files(recipe.train_ivectors)]

        changed = changed_values(recipe.train)
        return Stage(
            name="train",
            number=5,
            output="train",
            run=lambda: train(job, self._team),
            settings=[
                {name: value for name, value in changed.items() if name not in _BOOKKEEPING},
                recipe.seed,
                *map(config_content, recipe.nets),
                *ivector_settings(recipe.train_ivectors),
            ],
            inputs=inputs,
            in_settings=recipe.nets,
            resumes=True,
        )

    def _graph_stage(self) -> Stage:
        settings = self._recipe.graph
        return Stage(
            name="graph",
            number=6,
            output="graph",
            run=lambda: make_graph(Lang(self._graph_lang), self._trained, self._graph, settings),
            settings=changed_values(settings),
            inputs=lambda: [self._graph_lang, self._trained.model_file],
            replaced_by=self._recipe.data.graph,
        )

    def _model_stage(self) -> Stage:
        recipe, graph = self._recipe, GraphDirectory(self._graph)
        # With the user's own training features, the recipe's say how to make more like them.
        describes_audio = self._training_data.has_features and not self._test_data.has_features

        def run() -> None:
            self._model.copy_trained_model(self._trained)
            if extractor := extractor_of(self._trained):
                ExtractorDirectory(self._model.files.extractor).copy_from(extractor)
            GraphDirectory(self._model.files.graph).copy_from(graph)
            if describes_audio and not self._model.feature_options_file:
                self._model.write_feature_options(recipe.features)
            self._model.write_search_options(recipe.decode)
            if recipe.data.text_rules:
                TextRules.read(recipe.data.text_rules).write(self._model.files.text_rules)

        settings = [changed_values(recipe.decode)]
        if describes_audio:
            settings.append(changed_values(recipe.features))
        return Stage(
            name="model",
            number=7,
            output="model",
            run=run,
            settings=settings,
            inputs=lambda: [
                *self._trained.usual_files(),
                *graph.required_files(),
                *filter(Path.exists, self._trained.occasional_files()),
                *filter(Path.exists, [self._trained.files.extractor]),
                *filter(None, [recipe.data.text_rules]),
            ],
        )

    def _decode_stage(self) -> Stage:
        return Stage(
            name="decode",
            number=8,
            output="decode",
            run=self._decode,
            settings=self._decoding_settings(),
            inputs=self._decoding_files,
        )

    def _rescore_stage(self) -> Stage:
        data = self._recipe.data

        def rescoring() -> Rescoring:
            assert data.rescore_lm, "this stage is not needed without one"
            lang = None if data.graph else self._lang
            return Rescoring(data.rescore_lm, find_grammar(lang, GraphDirectory(self._graph)))

        def run() -> None:
            job = replace(self._test_job(), directory=self._rescored, rescoring=rescoring())
            decode(job, self._team)

        return Stage(
            name="rescore",
            output="decode_rescored",
            run=run,
            settings=self._decoding_settings(),
            inputs=lambda: [*self._decoding_files(), *filter(None, astuple(rescoring()))],
            needed=data.rescore_lm is not None,
        )

    def _decoding_settings(self) -> list[dict[str, Any]]:
        recipe = self._recipe
        settings = [changed_values(recipe.score), changed_values(recipe.decode)]
        settings += ivector_settings(recipe.test_ivectors)
        if outputs := changed_values(recipe.outputs):
            settings.append(outputs)
        return settings

    def _decoding_files(self) -> list[Path | str]:
        ivectors = self._ivector_files(self._recipe.test_ivectors)
        return [self._model.root, *self._test_data.files, *ivectors]

    def _test_job(self) -> DecodeJob:
        recipe = self._recipe
        return DecodeJob(
            model=self._model.model_file,
            graph=self._model.files.graph,
            data=recipe.data.test,
            directory=self._decoded,
            device=choose_device("cpu", self._team) if recipe.decode.int8 else self._device,
            search={
                name: value for name, value in asdict(recipe.decode).items() if value is not None
            },
            scoring=recipe.score,
            outputs=recipe.outputs,
            ivectors=recipe.test_ivectors,
            allow_pipes=self._allow_pipes,
        )

    def _decode(self) -> None:
        """Decode the utterances that training held out, and the test set, greedily too for CTC."""
        job = self._test_job()
        if held_out_ids := set(read_text(self._trained.root / HELD_OUT_FILE).split()):
            held_out = replace(
                job,
                data=self._features,
                ivectors=self._training_ivectors,
                only=held_out_ids,
                directory=self._decoded / "held_out",
            )
            decode(held_out, self._team)
        if self._model.is_ctc:
            greedy = replace(
                job,
                graph=None,
                search={},
                outputs=OutputSettings(),
                directory=self._decoded / "greedy",
            )
            decode(greedy, self._team)
        decode(job, self._team)  # The longest comes last, since a rerun finds only its pieces.

    def _usable_perturbation(self) -> Perturbation:
        """Return as much of the recipe's perturbation as applies, and warn of the rest."""
        recipe = self._recipe
        if self._training_data.has_features:
            if recipe.perturb != Perturbation():
                log.warning("%s has feats.scp, so 'perturb' does not apply", recipe.data.train)
            if recipe.compress_features:
                log.warning("%s has feats.scp, so nothing is compressed", recipe.data.train)
            if recipe.features != FeatureOptions() and self._test_data.has_features:
                log.warning("the data has feats.scp, so 'features' does not apply")
            return Perturbation()
        given_by_frame = recipe.data.ali or recipe.train_ivectors.table
        if given_by_frame and recipe.perturb.speeds != (1.0,):
            log.warning(
                "perturb.speeds does not apply: %s fits only the true speed", given_by_frame
            )
            return replace(recipe.perturb, speeds=(1.0,))
        return recipe.perturb

    @property
    def _training_ivectors(self) -> IvectorOptions:
        if self._extractor_choice:
            return IvectorOptions(online_ivector_dir=self._ivectors)
        return self._recipe.train_ivectors

    def _read_features(self) -> Corpus:
        return read_corpus(self._features, allow_pipes=self._allow_pipes)

    def _feature_files(self) -> list[Path | str]:
        if self._training_data.has_features:
            return [*self._training_data.files]
        return [self._features]

    def _ivector_files(self, options: IvectorOptions) -> list[Path]:
        return Ivectors(options, allow_pipes=self._allow_pipes).files()

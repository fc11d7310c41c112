"""The stages of a recipe, from audio to a word error rate."""

import json
import logging
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nnetbuild.config.lines import parse_lines
from nnetbuild.config.options import find_file
from nnetbuild.data.corpus import TABLE_FILES, Corpus, read_corpus
from nnetbuild.data.shards.side_files import with_local_paths
from nnetbuild.errors import InputError
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import EXTRACTOR_ID_FILE, IvectorOptions, Ivectors
from nnetbuild.features.options import (
    FEATURE_TYPES,
    FeatureOptions,
    Perturbation,
    recorded_options,
)
from nnetbuild.graph.characters import TOKENS_FILE
from nnetbuild.graph.hclg import make_graph
from nnetbuild.graph.lang import Lang, prepare_lang
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present, owned_directory, write_json, write_lines
from nnetbuild.io.flags import format_flags
from nnetbuild.io.tables import entry_file
from nnetbuild.io.text import read_lines, read_text
from nnetbuild.lfmmi.graphs import DENOMINATOR_FILE
from nnetbuild.model_dir.subsampling import SUBSAMPLING_FILE
from nnetbuild.nnet.files.sources import assemble, is_config
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.recipe.runner import Runner, Stage
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recognize.alignment import align
from nnetbuild.recognize.decoding import DecodeJob, decode
from nnetbuild.recognize.recognizer import SEARCH_FILE
from nnetbuild.report.page import REPORT_FILE, write_report
from nnetbuild.search.settings import OutputSettings
from nnetbuild.settings import changed_values
from nnetbuild.train.gmm import train_gmm
from nnetbuild.train.job import TrainJob, train
from nnetbuild.train.trees import build_tree

log = logging.getLogger(__name__)

_MODEL_FILES = ("final.mdl", "tree", "phones.txt", "cmvn_opts")
_FEATURE_FILES = tuple(f"{kind}.conf" for kind in FEATURE_TYPES)
_OCCASIONAL_FILES = (SUBSAMPLING_FILE, EXTRACTOR_ID_FILE, DENOMINATOR_FILE, TOKENS_FILE)
_GRAPH_FILES = ("HCLG.fst", "words.txt")
_LEXICON_FILES = ("L.fst", "words.txt", "topo", "oov.int", "phones")
_FILE_OPTIONS = ("matrix", "scales", "vector", "bias", "affine-transform-file")
_BOOKKEEPING = ("checkpoint_steps", "keep_checkpoints", "log_steps")  # No effect on the model.


def run_recipe(
    recipe: Recipe, work: Path, first: str | None, last: str | None, *, force: bool = False
) -> dict[str, Any] | None:
    """Return the contents of results.json, if the run went as far as decoding."""
    use_threads(recipe.threads)
    recipe, work = with_local_paths(recipe), work.absolute()
    stages = Stages(recipe, work).all()
    runner = Runner(stages, work, summary=work / "results.json")
    start = runner.position(first or "0", "--stage")
    stop = runner.position(last, "--stop-stage") if last else len(stages) - 1
    if stop < start:
        raise InputError(f"--stop-stage {last} comes before --stage {first or 0}")
    with owned_directory(work):
        stale = runner.run(start, stop, force=force)
        if stop < len(stages) - 1:
            return None
        results: dict[str, Any] = json.loads(read_text(work / "decode/results.json"))
        for name in ("held_out", "greedy"):
            if (further := work / "decode" / name / "results.json").exists():
                results[f"{name}_wer"] = json.loads(read_text(further)).get("wer")
        results |= {"out_of_date": stale} if stale else {"seed": recipe.seed}
        results |= {"note": recipe.note, "cpu_seconds": runner.cpu_seconds()}
        write_json(work / "results.json", results)
        write_report(work, work / REPORT_FILE)
        log.info("the report is %s", work / REPORT_FILE)
        return results


class Stages:
    def __init__(self, recipe: Recipe, work: Path) -> None:
        self._recipe, self._work = recipe, work
        self._device = choose_device(recipe.device)
        data = recipe.data
        self._source, self._test = read_corpus(data.train), read_corpus(data.test)
        self._features = data.train if self._source.has_features else work / "features"
        self._lang, self._trained = work / "lang", work / "train"
        self._ali, self._graph = data.ali or work / "ali", data.graph or work / "graph"
        self._is_lfmmi = recipe.train.objective == "lfmmi"
        wants_tree = self._is_lfmmi or bool(changed_values(recipe.tree))
        self._builds_tree = wants_tree and recipe.has_alignments and not data.ali
        self._nets = [path for path in (recipe.net, recipe.net_config) if path]
        self._perturbation = self._usable_perturbation()
        self._check_inputs()

    def all(self) -> list[Stage]:
        return [
            self._features_stage(),
            self._lang_stage(),
            self._gmm_stage(),
            self._align_stage(),
            self._tree_stage(),
            self._train_stage(),
            self._graph_stage(),
            self._model_stage(),
            self._decode_stage(),
        ]

    def _usable_perturbation(self) -> Perturbation:
        wanted, data = self._recipe.perturb, self._recipe.data
        if self._source.has_features:
            if wanted != Perturbation():
                log.warning("%s has feats.scp, so 'perturb' does not apply", data.train)
            if self._recipe.features != FeatureOptions() and self._test.has_features:
                log.warning("the data has feats.scp, so 'features' does not apply")
            return Perturbation()
        if (fixed := data.ali or self._recipe.train_ivectors.table) and wanted.speeds != (1.0,):
            log.warning("perturb.speeds does not apply: %s fits only the true speed", fixed)
            return replace(wanted, speeds=(1.0,))
        return wanted

    def _check_inputs(self) -> None:
        """Find now what would otherwise stop the run minutes later."""
        data = self._recipe.data
        needed = [data.lexicon, data.lm]
        if data.ali:
            needed = [self._ali / "final.mdl", *(self._graph / name for name in _GRAPH_FILES)]
        for path in (*self._nets, *needed):
            if path and not path.is_file():
                raise InputError("there is no such file", path)
        if data.ali and self._is_lfmmi:
            topology = TransitionModel.load(data.ali / "final.mdl").topology
            if not topology.has_self_loop_classes:
                raise InputError(
                    "for LF-MMI, data.ali and data.graph must be a chain model's", data.ali
                )
        for utterance in self._test.utterances:
            source = utterance.audio and utterance.audio.source
            if isinstance(source, Path) and not os.path.isfile(source):
                raise InputError(f"{utterance.subject}: there is no file {source}", utterance.place)
        for options in (self._recipe.train_ivectors, self._recipe.test_ivectors):
            Ivectors(options)
        # The true sizes are not known yet, but a mistake that two sizes give alike is real.
        mistakes = []
        for size in (40, 41):
            variables = {"feat_dim": size, "num_targets": size + 100}
            try:
                assemble(self._nets, variables, allocate=False, allow_missing=True)
            except InputError as error:
                mistakes.append(error)
        if len(mistakes) == 2 and str(mistakes[0]) == str(mistakes[1]):
            raise mistakes[0]

    def _using_features(self, stage: Stage) -> Stage:
        """Add the training features to a stage's inputs."""
        if self._source.has_features:
            return replace(stage, inputs=lambda: [*_files_of(self._source), *stage.inputs()])
        return replace(stage, inputs=lambda: [self._features, *stage.inputs()])

    def _features_stage(self) -> Stage:
        options, perturbation, seed = self._recipe.features, self._perturbation, self._recipe.seed
        return Stage(
            name="features",
            output="features",
            run=lambda: extract_features(self._source, self._features, options, perturbation, seed),
            settings=[
                changed_values(options),
                changed_values(perturbation),
                seed if perturbation.volume else None,
            ],
            inputs=lambda: _files_of(self._source),
            replaced_by=self._features / "feats.scp" if self._source.has_features else None,
        )

    def _lang_stage(self) -> Stage:
        data, settings = self._recipe.data, self._recipe.lang

        def prepare() -> None:
            if data.lexicon:
                prepare_lang(data.lexicon, data.lm, self._lang, settings)

        return Stage(
            name="lang",
            output="lang",
            run=prepare,
            settings=changed_values(settings),
            inputs=lambda: [path for path in (data.lexicon, data.lm) if path],
            replaced_by=data.graph,
        )

    def _gmm_stage(self) -> Stage:
        settings, seed, folder = self._recipe.gmm, self._recipe.seed, self._work / "gmm"
        stage = Stage(
            name="gmm",
            output="gmm",
            run=lambda: train_gmm(
                read_corpus(self._features), Lang(self._lang), folder, settings, seed
            ),
            settings=[changed_values(settings), seed],
            inputs=lambda: [self._lang / name for name in _LEXICON_FILES],
            replaced_by=self._recipe.data.ali,
            needed=self._recipe.has_alignments,
        )
        return self._using_features(stage)

    def _align_stage(self) -> Stage:
        model = self._work / "gmm/final.mdl"
        stage = Stage(
            name="align",
            output="ali",
            run=lambda: align(
                read_corpus(self._features), Lang(self._lang), model, self._ali, self._device
            ),
            settings=None,
            inputs=lambda: [model.parent, *(self._lang / name for name in _LEXICON_FILES)],
            replaced_by=self._recipe.data.ali,
            needed=self._recipe.has_alignments,
        )
        return self._using_features(stage)

    def _tree_stage(self) -> Stage:
        settings, folder = self._recipe.tree, self._work / "tree"
        if self._is_lfmmi:
            factor = (
                settings.frame_subsampling_factor or self._recipe.train.frame_subsampling_factor
            )
            settings = replace(settings, topology="chain", frame_subsampling_factor=factor)
        stage = Stage(
            name="tree",
            output="tree",
            run=lambda: build_tree(
                read_corpus(self._features), Lang(self._lang), self._ali, folder, settings
            ),
            settings=changed_values(settings),
            inputs=lambda: [self._ali, self._lang / "phones"],
            needed=self._builds_tree,
        )
        return self._using_features(stage)

    def _train_stage(self) -> Stage:
        recipe = self._recipe
        ali = self._work / "tree" if self._builds_tree else self._ali
        uses_lang = self._is_lfmmi and not recipe.data.ali
        job = TrainJob(
            net=recipe.net,
            configs=tuple(self._nets[1:]),
            ivectors=recipe.train_ivectors,
            data=self._features,
            ali=ali if recipe.has_alignments else None,
            lang=self._lang if uses_lang else None,
            directory=self._trained,
            settings=recipe.train,
            device=self._device,
            seed=recipe.seed,
        )
        settings = {
            k: value for k, value in changed_values(recipe.train).items() if k not in _BOOKKEEPING
        }
        stage = Stage(
            name="train",
            output="train",
            run=lambda: train(job),
            settings=[
                settings,
                recipe.seed,
                *map(_config_content, self._nets),
                *_ivector_settings(recipe.train_ivectors),
            ],
            inputs=lambda: [
                *(file for net in self._nets for file in _files_of_net(net)),
                *(_files_of_alignments(ali) if recipe.has_alignments else ()),
                *(self._lang / name for name in _LEXICON_FILES if uses_lang),
                *Ivectors(recipe.train_ivectors).files(),
            ],
            resumes=True,
        )
        return self._using_features(stage)

    def _graph_stage(self) -> Stage:
        settings, model = self._recipe.graph, self._trained / "final.mdl"
        return Stage(
            name="graph",
            output="graph",
            run=lambda: make_graph(Lang(self._lang), model, self._graph, settings),
            settings=changed_values(settings),
            inputs=lambda: [self._lang, model],
            replaced_by=self._recipe.data.graph,
        )

    def _model_stage(self) -> Stage:
        folder, names = self._work / "model", (*_MODEL_FILES, *_FEATURE_FILES)
        # With the user's own training features, these say how to make more like them.
        describes_audio = self._source.has_features and not self._test.has_features
        features = [changed_values(self._recipe.features)] if describes_audio else []

        def gather() -> None:
            copy_present((*names, *_OCCASIONAL_FILES), self._trained, folder)
            copy_present(_GRAPH_FILES, self._graph, folder / "graph")
            if describes_audio and not recorded_options(folder):
                self._recipe.features.write(folder)
            write_lines(folder / SEARCH_FILE, format_flags(self._recipe.decode))

        return Stage(
            name="model",
            output="model",
            run=gather,
            settings=[changed_values(self._recipe.decode), *features],
            inputs=lambda: [
                *(self._trained / name for name in names),
                *(self._graph / name for name in _GRAPH_FILES),
                *(file for name in _OCCASIONAL_FILES for file in self._trained.glob(name)),
            ],
        )

    def _decode_stage(self) -> Stage:
        recipe, model = self._recipe, self._work / "model"

        def decode_both() -> None:
            job = DecodeJob(
                model=model / "final.mdl",
                graph=model / "graph",
                data=recipe.data.test,
                directory=self._work / "decode",
                device=self._device,
                search={k: v for k, v in asdict(recipe.decode).items() if v is not None},
                scoring=recipe.score,
                outputs=recipe.outputs,
                ivectors=recipe.test_ivectors,
            )
            decode(job)
            if (model / TOKENS_FILE).exists():
                decode(
                    replace(
                        job,
                        graph=None,
                        search={},
                        outputs=OutputSettings(),
                        directory=job.directory / "greedy",
                    )
                )
            if held_out := set(read_text(self._trained / "valid_uttlist").split()):
                job = replace(job, data=self._features, ivectors=recipe.train_ivectors)
                decode(replace(job, directory=job.directory / "held_out", only=held_out))

        return Stage(
            name="decode",
            output="decode",
            run=decode_both,
            settings=[
                changed_values(recipe.score),
                changed_values(recipe.decode),
                *_ivector_settings(recipe.test_ivectors),
                *filter(None, [changed_values(recipe.outputs)]),
            ],
            inputs=lambda: [model, *_files_of(self._test), *Ivectors(recipe.test_ivectors).files()],
        )


def _ivector_settings(options: IvectorOptions) -> list[dict[str, Any]]:
    """Empty without i-vectors, so that a work directory from before them is up to date."""
    return [changed_values(options)] if options.table else []


def _files_of(corpus: Corpus) -> list[Path]:
    """A corpus's tables, and the audio files or archives that they point to."""
    if corpus.shards:
        return corpus.shards.fingerprint_files()
    tables = [corpus.path / name for name in TABLE_FILES] if corpus.path.is_dir() else [corpus.path]
    sources = (
        utterance.audio.source if utterance.audio else entry_file(utterance.features or "")
        for utterance in corpus.utterances
    )
    return [*tables, *(source for source in dict.fromkeys(sources) if isinstance(source, Path))]


def _files_of_alignments(ali: Path) -> list[Path]:
    return [ali / "final.mdl", *sorted(ali.glob("ali.*.gz")), *ali.glob(SUBSAMPLING_FILE)]


def _config_content(net: Path) -> list[tuple[str, dict[str, str]]]:
    """What a config says, so that a new comment does not mean training again."""
    variables = {name: f"<{name}>" for name in ("feat_dim", "num_targets")}
    lines = parse_lines(read_lines(net), variables) if is_config(net) else []
    return [(line.keyword, dict(line.values)) for line in lines]


def _files_of_net(net: Path) -> list[Path]:
    """A model itself, or the matrices that a config names."""
    lines = _config_content(net)
    names = [values[key] for _, values in lines for key in _FILE_OPTIONS if key in values]
    return [path for name in names if (path := find_file(name, net.parent))] if lines else [net]

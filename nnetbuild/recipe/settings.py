"""The keys of a recipe file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.features.options import FeatureOptions, Perturbation
from nnetbuild.graph.settings import GraphSettings, LangSettings
from nnetbuild.io.streams import is_command
from nnetbuild.io.yaml_settings import apply_overrides, build_settings, read_values, read_yaml
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.model_dir.directory import model_file_in
from nnetbuild.search.settings import OutputSettings, ScoreSettings, SearchSettings
from nnetbuild.settings import changed_values, setting
from nnetbuild.train.ivector.settings import ExtractorSettings
from nnetbuild.train.objectives.table import DEFAULT_OBJECTIVE, OBJECTIVES
from nnetbuild.train.settings import GmmSettings, TrainSettings, TreeSettings


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The corpora and the language, as a recipe's `data` section names them."""

    train: Path = setting(doc="A data directory, a manifest or a shard set")
    test: Path = setting(doc="Likewise")
    lexicon: Path | None = setting(
        None, "'word phone ...' lines. Without it, letters are the units"
    )
    lm: Path | None = setting(None, "An ARPA language model")
    rescore_lm: Path | None = setting(None, "A larger ARPA model, or a G.carpa, to rescore with")
    text_rules: Path | None = setting(
        None, "How prepare normalized the text. The model keeps them, and references follow them"
    )
    ali: Path | None = setting(None, "Kaldi's ali.*.gz and final.mdl, in place of ours")
    graph: Path | None = setting(None, "The matching HCLG.fst and words.txt")

    def __post_init__(self) -> None:
        if (self.ali is None) != (self.graph is None):
            raise InputError("data.ali and data.graph go together: give both or neither")
        if self.ali is None and self.lm is None:
            raise InputError("give data.lm, or else data.ali and data.graph")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a recipe file says. A field without a default is one of its sections."""

    net: Path = setting(doc="The network's config, which may use $feat_dim and $num_targets")
    net_config: Path | None = setting(None, "A config to apply on top, where net is a model")
    seed: int = setting(0, at_least=0, below=2**32)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N", pattern=r"auto|cpu|cuda(:[0-9]+)?")
    threads: int | None = setting(None, "Default: one for each core", at_least=1, at_most=4096)
    note: str = setting("", "Printed with the result, and copied to results.json")
    flat_start: bool = setting(False, "Train LF-MMI from transcripts alone, with no GMM")
    compress_features: bool | None = setting(
        None, "Store a byte for each value, as Kaldi does. Default: for over 20 hours of speech"
    )
    learn_pronunciations: bool = setting(
        False, "Give training words that the lexicon lacks pronunciations learned from it"
    )
    estimate_pronunciations: bool = setting(
        False, "Weigh the graph's pronunciations and pauses by their use in the alignments"
    )
    data: DataSettings
    features: FeatureOptions
    perturb: Perturbation
    train_ivectors: IvectorOptions
    test_ivectors: IvectorOptions
    extractor: ExtractorSettings
    lang: LangSettings
    gmm: GmmSettings
    tree: TreeSettings
    train: TrainSettings
    graph: GraphSettings
    decode: SearchSettings
    score: ScoreSettings
    outputs: OutputSettings
    cluster: ClusterSettings

    def __post_init__(self) -> None:
        if bool(self.train_ivectors.table) != bool(self.test_ivectors.table):
            raise InputError("train_ivectors and test_ivectors go together: give both or neither")
        if self.train_ivectors.table and changed_values(self.extractor):
            raise InputError("train_ivectors are given, so 'extractor' does not apply")
        if self.extractor.ivector_dim:
            raise InputError("extractor.ivector_dim does not apply: the network's input sets it")
        objective = self.train.objective
        if self.flat_start and objective != "lfmmi":
            raise InputError("flat_start needs train.objective: lfmmi")
        if self.data.ali and not self.has_alignments:
            raise InputError("this training takes no alignments; give data.lexicon and data.lm")
        for name in ("gmm", "tree"):
            if changed_values(getattr(self, name)) and not self.has_alignments:
                raise InputError(f"this training takes no alignments, so '{name}' does not apply")
        if self.learn_pronunciations and (self.data.graph or not self.data.lexicon):
            raise InputError("learn_pronunciations needs data.lexicon, and no data.graph")
        if self.estimate_pronunciations and (self.data.ali or not self.has_alignments):
            raise InputError("estimate_pronunciations needs the recipe's own GMM alignments")
        if not (self.graph.keep_oov or self.lang.oov):
            raise InputError("graph.keep_oov does not apply without lang.oov")
        if self.data.ali and changed_values(self.tree):
            raise InputError("data.graph is for the tree of data.ali, so 'tree' does not apply")
        if self.train.leaves and not self.flat_start:
            raise InputError("train.leaves is for a flat start; set tree.leaves")
        if objective == "lfmmi" and self.tree.topology == "same":
            raise InputError("LF-MMI needs the chain topology")

    @property
    def nets(self) -> list[Path]:
        """The network's files, in the order in which they are applied."""
        return [path for path in (model_file_in(self.net), self.net_config) if path]

    @property
    def has_alignments(self) -> bool:
        """Whether this kind of training starts from alignments."""
        listing = OBJECTIVES[self.train.objective or DEFAULT_OBJECTIVE]
        return listing.takes_alignments and not self.flat_start

    @property
    def builds_tree(self) -> bool:
        """Whether the GMM's alignments are converted to a new tree before training."""
        wants_tree = self.train.objective == "lfmmi" or bool(changed_values(self.tree))
        return wants_tree and self.has_alignments and not self.data.ali


def _anchored(table: str, folder: Path, variables: dict[str, str]) -> str:
    """Return a table's specifier with its file, like any path in a recipe, taken from `folder`."""
    kind, colon, source = Template(table).safe_substitute(variables).partition(":")
    is_file = colon and source.strip() not in ("", "-") and not is_command(source)
    return f"{kind}{colon}{folder / source.strip() if is_file else source}"


def anchor_ivectors(values: dict[str, Any], path: Path, variables: dict[str, str]) -> None:
    """Make the tables of i-vectors in the values of the recipe at `path` absolute, in place."""
    for section in (values.get("train_ivectors", {}), values.get("test_ivectors", {})):
        for key in section.keys() & {"ivectors", "online_ivectors"}:
            section[key] = _anchored(section[key], path.parent.absolute(), variables)


def read_recipe(path: Path, work: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe for the work directory `work`. Each override is KEY=VALUE, as for `--set`."""
    variables = {"work": str(work.absolute())}
    values = read_values(Recipe, read_yaml(path), path, variables)
    anchor_ivectors(values, path, variables)
    apply_overrides(Recipe, values, overrides)
    with located(path):
        return build_settings(Recipe, values)

"""Every command's arguments. The command NAME runs `run_NAME` in the module that it names."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nnetbuild.cli.arguments import Parser
from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.data.feature_options import Perturbation
from nnetbuild.data.ivectors import IvectorOptions
from nnetbuild.graph.settings import GraphSettings, LangSettings
from nnetbuild.recipe.settings import GmmSettings
from nnetbuild.search.settings import ScoreSettings, SearchSettings
from nnetbuild.train.settings import TrainSettings

Declare = Callable[[Parser], None]

_NET = "A config, an xconfig, a Kaldi .raw or .mdl model, or a checkpoint"
_DATA = "A Kaldi data directory or a JSON Lines manifest"
_LANG = "A lang directory"
_BINARY = "Write binary, or else text"


class Command(NamedTuple):
    module: str
    summary: str
    declare: Declare


COMMANDS: dict[str, Command] = {}


def _command(name: str, module: str, summary: str) -> Callable[[Declare], Declare]:
    def register(declare: Declare) -> Declare:
        COMMANDS[name] = Command(module, summary, declare)
        return declare

    return register


def _recipe_options(parser: Parser) -> None:
    parser.path("dir", "The work directory")
    parser.option("stage", str, "Start at this stage, by number or name", metavar="S")
    parser.option("stop-stage", str, "Stop after this stage", metavar="S")
    parser.option("force", bool, "Run stages even if they are unchanged", False)
    parser.assignments("Override a key of the recipe, such as train.epochs=8", "KEY=VALUE")
    parser.runtime(seed=True)


def _feature_options(parser: Parser) -> None:
    parser.path(
        "fbank-config", "Compute filterbanks with Kaldi's options in this file", required=False
    )
    parser.path("mfcc-config", "Compute MFCCs with Kaldi's options in this file", required=False)


@_command("demo", "recipes", "Train and score a recogniser on the synthetic digits in the package")
def _demo(parser: Parser) -> None:
    _recipe_options(parser)


@_command("run", "recipes", "Run a recipe, from audio to a word error rate")
def _run(parser: Parser) -> None:
    parser.add_argument("recipe", type=Path, metavar="RECIPE.yaml")
    _recipe_options(parser)


@_command("info", "networks", "Show a network's nodes, shapes, context and parameters")
def _info(parser: Parser) -> None:
    parser.add_argument("net", metavar="NET", help=_NET)
    parser.option("json", bool, "Print JSON", False)
    parser.variables()


@_command("init", "networks", "Make a model from configs, applied in order")
def _init(parser: Parser) -> None:
    parser.add_argument("nets", nargs="+", metavar="NET", help="The first may be a model")
    parser.add_argument("out", metavar="OUT")
    parser.option("binary", bool, _BINARY, True)
    parser.seed()
    parser.variables()


@_command("expand", "networks", "Expand an xconfig into DIR/final.config")
def _expand(parser: Parser) -> None:
    parser.add_argument("xconfig", type=Path, metavar="XCONFIG")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.variables()


@_command("copy", "networks", "Copy a model, as binary or text, and edit it on the way")
def _copy(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_NET)
    parser.add_argument("out", metavar="OUT")
    parser.option("binary", bool, _BINARY, True)
    parser.option("raw", bool, "Leave out the transition model and priors", False)
    parser.option("nnet-config", str, "A config to apply on top, first", metavar="FILE")
    parser.option("learning-rate", float, "Then set every learning rate", at_least=0)
    parser.option("edits-config", str, "Then apply the directives in this file", metavar="FILE")
    parser.option("edits", str, "Then apply these directives, separated by ';'")
    parser.option("for-kaldi", bool, "Rewrite 3D convolutions as what released Kaldi reads", False)
    parser.seed()
    parser.variables()


@_command("compute", "compute", "Run a network over a table of features")
def _compute(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_NET)
    parser.add_argument("features", metavar="RSPEC", help="Such as scp:feats.scp")
    parser.add_argument("output", metavar="WSPEC", help="Such as ark,t:-")
    parser.option("frame-subsampling-factor", int, "Compute every nth frame", 1, at_least=1)
    parser.option("use-priors", bool, "Subtract the model's log priors", False)
    parser.option("apply-exp", bool, "Write the exponential of the output", False)
    for side, edge in (("left", "first"), ("right", "last")):
        doc = f"Further copies of the {edge} frame, for a recurrence to start on"
        parser.option(f"extra-{side}-context", int, doc, 0, at_least=0, at_most=MAX_CONTEXT)
    parser.option("utt2spk", str, "Look --ivectors up by speaker", metavar="RSPEC")
    parser.settings("i-vectors", IvectorOptions)
    parser.variables()
    parser.runtime(seed=True)


@_command("features", "stages", "Compute features and CMVN statistics")
def _features(parser: Parser) -> None:
    parser.path("data", _DATA)
    parser.path("dir", "The data directory to write")
    _feature_options(parser)
    parser.settings("perturbation", Perturbation)
    parser.seed()


@_command("lang", "stages", "Make a lang directory from a lexicon and a language model")
def _lang(parser: Parser) -> None:
    parser.path("lexicon", "'word phone ...' lines")
    parser.path("lm", "An ARPA language model", required=False)
    parser.path("dir", "The lang directory to write")
    parser.settings("lexicon", LangSettings)


@_command("gmm", "stages", "Train a monophone GMM from a flat start")
def _gmm(parser: Parser) -> None:
    parser.path("data", "A data directory with feats.scp and text")
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write final.mdl")
    parser.settings("GMM", GmmSettings)
    parser.threads()
    parser.seed()


@_command("align", "stages", "Align transcripts with a monophone GMM or network")
def _align(parser: Parser) -> None:
    parser.path("model", "A final.mdl")
    parser.path("data", "A data directory with feats.scp and text")
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write ali.1.gz")
    parser.runtime()
    parser.settings("i-vectors", IvectorOptions)


@_command("train", "stages", "Train a network with cross-entropy; run it again to resume")
def _train(parser: Parser) -> None:
    parser.add_argument(
        "--net",
        type=Path,
        action="append",
        required=True,
        help=f"{_NET}. $feat_dim and $num_targets are filled in. Repeat it to apply configs on top",
    )
    parser.path("data", _DATA)
    parser.path("ali", "A directory with ali.*.gz and final.mdl")
    parser.path("dir", "Where to write final.mdl and checkpoints")
    parser.path("config", "YAML with the settings below, or a recipe", required=False)
    _feature_options(parser)
    parser.variables()
    parser.runtime(seed=True)
    parser.settings("i-vectors", IvectorOptions)
    parser.settings("training", TrainSettings)


@_command("graph", "stages", "Make the decoding graph, HCLG")
def _graph(parser: Parser) -> None:
    parser.path("model", "A monophone final.mdl")
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write HCLG.fst")
    parser.settings("graph", GraphSettings)


@_command("decode", "stages", "Recognise speech, and score it if there are transcripts")
def _decode(parser: Parser) -> None:
    parser.path("model", "A .mdl or a checkpoint")
    parser.path("graph", "A directory with HCLG.fst and words.txt")
    parser.path("data", _DATA)
    parser.path("dir", "Where to write text and results.json")
    _feature_options(parser)
    parser.runtime()
    parser.settings("i-vectors", IvectorOptions)
    parser.settings("search (a decode.conf beside the model replaces the defaults)", SearchSettings)
    parser.settings("scoring", ScoreSettings)


@_command("score", "score", "Compute the word error rate of hypotheses")
def _score(parser: Parser) -> None:
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="'utterance words' lines")
    parser.add_argument("hypotheses", type=Path, metavar="HYPOTHESES")
    parser.settings("scoring", ScoreSettings)

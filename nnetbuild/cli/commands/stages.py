"""The arguments of the commands that are stages of a recipe."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, NET, command
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.features.options import Perturbation
from nnetbuild.graph.settings import GraphSettings, LangSettings
from nnetbuild.search.settings import (
    AlignSettings,
    OutputSettings,
    ScoreSettings,
    SearchSettings,
    TimeFormats,
)
from nnetbuild.text.settings import TextSettings
from nnetbuild.train.settings import GmmSettings, TrainSettings, TreeSettings

_MODEL = "A .mdl, a checkpoint, or a model directory or its zip"
_LANG = "A lang directory"


@command("features", "features", "Compute features and CMVN statistics")
def _features(parser: Parser) -> None:
    parser.path("data", DATA)
    parser.path("dir", "The data directory to write")
    parser.feature_configs()
    parser.channel()
    parser.option("compress", bool, "Store a byte for each value, as Kaldi does", False)
    parser.settings("perturbation", Perturbation)
    parser.seed()
    parser.threads()
    parser.workers()


@command("lang", "language", "Make a lang directory from a lexicon and a language model")
def _lang(parser: Parser) -> None:
    parser.path("lexicon", "'word phone ...' lines")
    parser.path("lm", "An ARPA language model", required=False)
    parser.path("dir", "The lang directory to write")
    parser.settings("lexicon", LangSettings)


@command("g2p", "g2p", "Pronounce words, by a model that is learned from a lexicon")
def _g2p(parser: Parser) -> None:
    parser.add_argument("words", type=Path, metavar="WORDS", help="A word on each line")
    parser.path("lexicon", "The lexicon to learn from. Default: letters as units", required=False)


@command("lm", "language", "Estimate an n-gram language model from transcripts or plain text")
def _lm(parser: Parser) -> None:
    parser.add_argument("text", type=Path, metavar="TEXT", help="A sentence on each line")
    parser.add_argument("out", type=Path, metavar="OUT.arpa")
    parser.option("order", int, "", 3, at_least=1, at_most=6)
    parser.option("ids", bool, "Whether each line begins with an id. Default: as the text shows")
    parser.path("model", "A model directory, whose words the text is to match", required=False)
    parser.settings("text", TextSettings)


@command("gmm", "training", "Train a monophone GMM from a flat start")
def _gmm(parser: Parser) -> None:
    parser.path("data", "A data directory with feats.scp and text")
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write final.mdl")
    parser.settings("GMM", GmmSettings)
    parser.threads()
    parser.seed()


@command("align", "recognition", "Align transcripts with a GMM or a network")
def _align(parser: Parser) -> None:
    parser.model("--model", _MODEL)
    doc = "For a model whose directory does not say it"
    parser.option("frame-subsampling-factor", int, doc, at_least=1, at_most=100)
    parser.path("data", DATA)
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write ali.1.gz and scores.tsv")
    parser.channel()
    parser.settings("times", TimeFormats)
    parser.settings("search", AlignSettings)
    parser.runtime()
    parser.workers()
    parser.settings("i-vectors", IvectorOptions)

    parser.settings("transcripts", TextSettings)
    parser.option("g2p", bool, "Learn pronunciations for words that the lexicon lacks", True)


@command("tree", "training", "Build a context-dependent tree, and convert alignments to it")
def _tree(parser: Parser) -> None:
    parser.path("data", "A data directory with feats.scp")
    parser.path("lang", _LANG)
    parser.path("ali", "A directory with ali.*.gz and final.mdl")
    parser.path("dir", "Where to write tree, final.mdl and ali.1.gz")
    parser.settings("tree", TreeSettings)
    parser.threads()
    parser.workers()


@command("train", "training", "Train or fine-tune a network; run it again to resume")
def _train(parser: Parser) -> None:
    parser.model(
        "--net",
        f"{NET}. $feat_dim and $num_targets are filled in. Repeat it to apply configs on top",
        action="append",
    )
    parser.path("data", DATA)
    parser.path("ali", "A directory with ali.*.gz and final.mdl", required=False)
    parser.path("lang", f"{_LANG}, for LF-MMI", required=False)
    parser.path("dir", "Where to write final.mdl and checkpoints")
    parser.path("config", "YAML with the settings below, or a recipe", required=False)
    parser.feature_configs()
    parser.channel()
    parser.variables()
    parser.runtime(seed=True)
    parser.workers()
    parser.settings("i-vectors", IvectorOptions)
    parser.settings("training", TrainSettings)


@command("graph", "language", "Make the decoding graph, HCLG")
def _graph(parser: Parser) -> None:
    parser.model("--model", f"{_MODEL}. It needs its tree or tokens.txt")
    parser.path("lang", _LANG)
    parser.path("dir", "Where to write HCLG.fst")
    parser.settings("graph", GraphSettings)


@command("decode", "recognition", "Recognise speech, and score it if there are transcripts")
def _decode(parser: Parser) -> None:
    parser.model("--model", _MODEL)
    parser.path(
        "graph",
        "A graph directory. Default: the model's own, but CTC is decoded greedily",
        required=False,
    )
    parser.path("data", DATA)
    parser.path("dir", "Where to write text and results.json")
    parser.path(
        "rescore",
        "Rescore the lattices with this language model: an ARPA file, or Kaldi's G.carpa",
        required=False,
    )
    parser.path(
        "old-lm",
        "For --rescore, the graph's G.fst or its lang directory. "
        "Default: the G.fst in the graph directory, beside it, or in ../lang",
        required=False,
    )
    parser.feature_configs()
    parser.channel()
    parser.runtime()
    parser.workers()
    parser.settings("i-vectors", IvectorOptions)
    parser.settings("search (a decode.conf beside the model replaces the defaults)", SearchSettings)
    parser.settings("scoring", ScoreSettings)
    parser.settings("references", TextSettings)
    parser.settings("further outputs", OutputSettings)


@command("score", "score", "Compute the word error rate of hypotheses")
def _score(parser: Parser) -> None:
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="'utterance words' lines")
    parser.add_argument("hypotheses", type=Path, metavar="HYPOTHESES")
    parser.path(
        "details", "Write aligned errors and each speaker's rate here, as JSON", required=False
    )
    parser.path("utt2spk", "For --details", required=False)
    parser.path("model", "A model directory, whose words the text is to match", required=False)
    parser.settings("text", TextSettings)
    parser.settings("scoring", ScoreSettings)

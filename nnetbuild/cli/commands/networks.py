"""The arguments of the commands that work on one network."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import NET, command
from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.features.ivector.tables import IvectorOptions

_BINARY = "Write binary, or else text"


@command("info", "networks", "Show a network's nodes, shapes, context and parameters")
def _info(parser: Parser) -> None:
    parser.add_argument("net", metavar="NET", help=NET)
    parser.option("json", bool, "Print JSON", False)
    parser.option("dot", bool, "Print a drawing, for Graphviz", False)
    parser.variables()


@command("init", "networks", "Make a model from configs, applied in order")
def _init(parser: Parser) -> None:
    parser.add_argument("nets", nargs="+", metavar="NET", help="The first may be a model")
    parser.add_argument("out", metavar="OUT")
    parser.option("binary", bool, _BINARY, True)
    parser.seed()
    parser.variables()


@command("expand", "networks", "Expand an xconfig into DIR/final.config")
def _expand(parser: Parser) -> None:
    parser.add_argument("xconfig", type=Path, metavar="XCONFIG")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.variables()


@command("copy", "networks", "Copy a model, as binary or text, and edit it on the way")
def _copy(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=NET)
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


@command("compute", "recognition", "Run a network over a table of features")
def _compute(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=NET)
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


@command("export", "export", "Write a network as ONNX, or a model directory for Vosk and Kaldi")
def _export(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=NET)
    parser.add_argument("out", type=Path, metavar="OUT", help="A file, or for vosk a new directory")
    parser.option("format", str, "onnx or vosk", "onnx", choices=("onnx", "vosk"))
    doc = "Give every nth frame. Default: 1, or for vosk the model's own"
    parser.option("frame-subsampling-factor", int, doc, at_least=1, at_most=100)
    parser.option("int8", bool, "For onnx: keep and multiply affine weights in 8 bits", False)
    parser.path("graph", "For vosk: a graph directory. Default: the model's own", required=False)
    parser.path("rescore", "For vosk: a large ARPA model or G.carpa to include", required=False)
    parser.path("old-lm", "For --rescore, as in decode", required=False)
    parser.seed()
    parser.variables()

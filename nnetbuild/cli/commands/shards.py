"""The arguments of the commands that make and copy shard sets."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, command


def _jobs(parser: Parser) -> None:
    parser.option("jobs", int, "Files at a time", 8, at_least=1, at_most=256, aliases=("nj",))


@command("shard", "shards", "Pack data into tar shards, with an index and side files")
def _shard(parser: Parser) -> None:
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA", help=DATA)
    parser.add_argument("out", type=Path, metavar="OUT", help="The folder to write")
    parser.option("num-shards", int, "How many; required", at_least=1, at_most=100_000)
    parser.option("audio", bool, "Pack wav.scp even where there is a feats.scp", False)
    parser.channel()
    parser.option("force", bool, "Replace a different shard set in OUT", False)
    for name, doc in (
        ("lexicon", "A lexicon, carried as lexicon.txt"),
        ("lm", "An ARPA language model, carried as lm.arpa"),
        ("lang", "A lang directory, carried as lang"),
        ("ali", "A directory with ali.*.gz and final.mdl, carried as ali"),
        ("graph", "A directory with HCLG.fst and words.txt, carried as graph"),
        ("tree", "A tree, carried as tree"),
    ):
        parser.path(name, doc, required=False)
    parser.add_argument(
        "--side",
        action="append",
        default=[],
        metavar="[NAME=]PATH",
        help="Any other file or folder to carry. May be repeated",
    )


@command("upload", "shards", "Copy a shard set to a store; run it again to resume or repair")
def _upload(parser: Parser) -> None:
    parser.add_argument("shards", metavar="SHARDS", help="The folder that 'shard' wrote")
    parser.add_argument("url", metavar="URL", help="Such as s3://bucket/corpus, or a folder")
    parser.option("force", bool, "Replace different files of the same names", False)
    _jobs(parser)


@command("verify", "shards", "Check a shard set, and name each damaged or missing file")
def _verify(parser: Parser) -> None:
    parser.add_argument("url", metavar="URL", help="The URL or folder of a shard set")
    _jobs(parser)

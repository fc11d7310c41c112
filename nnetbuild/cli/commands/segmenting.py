"""The arguments of `segment`."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, command
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.text.settings import TextSettings


@command("segment", "segmenting", "Cut long recordings into utterances, by untimed transcripts")
def _segment(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="A network or a GMM")
    parser.path("data", DATA)
    parser.path("dir", "The data directory to write")
    parser.path("lexicon", "Further words, as 'word phone ...' lines", required=False)
    parser.path("lang", "A lang directory, for a model that has no graph", required=False)
    parser.feature_configs()
    parser.channel()
    parser.runtime()
    parser.workers()
    parser.settings("cutting", SegmentSettings)
    parser.settings("text", TextSettings)

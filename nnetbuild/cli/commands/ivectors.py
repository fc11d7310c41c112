"""The arguments of the commands that make i-vectors."""

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, command
from nnetbuild.features.ivector.options import IvectorTableOptions, OnlineIvectorOptions
from nnetbuild.train.ivector.settings import ExtractorSettings


@command("ivector-extractor", "ivectors", "Train an i-vector extractor and its UBM")
def _ivector_extractor(parser: Parser) -> None:
    parser.path("data", DATA)
    parser.path("dir", "Where to write final.ie, final.dubm, final.mat and the rest")
    parser.feature_configs()
    parser.channel()
    parser.path("online-cmvn-config", "A file with apply-cmvn-online's options", required=False)
    parser.settings("extractor", ExtractorSettings)
    parser.threads()
    parser.seed()


@command("ivectors", "ivectors", "Compute online i-vectors with an extractor")
def _ivectors(parser: Parser) -> None:
    parser.path("extractor", "A directory with final.ie, ours or Kaldi's, or a model that has one")
    parser.path("data", DATA)
    parser.path("dir", "Where to write ivector_online.scp and ivector_period")
    parser.feature_configs()
    parser.channel()
    parser.settings("i-vectors", OnlineIvectorOptions)
    parser.settings("table", IvectorTableOptions)
    parser.threads()
    parser.workers()

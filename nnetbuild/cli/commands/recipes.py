"""The arguments of the commands that run a whole recipe."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, command
from nnetbuild.text.settings import TextSettings


def recipe_options(parser: Parser) -> None:
    """Add the options that every command which runs a recipe has."""
    parser.path("dir", "The work directory")
    parser.option("stage", str, "Start at this stage, by number or name", metavar="S")
    parser.option("stop-stage", str, "Stop after this stage", metavar="S")
    parser.option("force", bool, "Run stages even if they are unchanged", False)
    parser.assignments("Override a key of the recipe, such as train.epochs=8", "KEY=VALUE")
    parser.runtime(seed=True)


@command("demo", "recipes", "Train and score a recogniser on the synthetic digits in the package")
def _demo(parser: Parser) -> None:
    recipe_options(parser)
    parser.workers()


@command("run", "recipes", "Run a recipe, from audio to a word error rate")
def _run(parser: Parser) -> None:
    parser.add_argument("recipe", type=Path, metavar="RECIPE.yaml")
    recipe_options(parser)
    parser.workers()


@command("prepare", "prepare", "Check your own corpus, and write a recipe that suits it")
def _prepare(parser: Parser) -> None:
    parser.path("train", DATA)
    parser.path("test", "Likewise. Default: a tenth of the training speakers", required=False)
    parser.path("lexicon", "'word phone ...' lines. Default: letters as units", required=False)
    parser.path(
        "lm", "An ARPA model. Default: a trigram of the training transcripts", required=False
    )
    parser.path("text", "More sentences for that trigram, one on each line", required=False)
    parser.path("model", "A model directory to cut long recordings with", required=False)
    parser.path("dir", "The work directory, in which prepared/ is written")
    parser.settings("text", TextSettings)


@command("report", "report", "Write one HTML page about a work directory")
def _report(parser: Parser) -> None:
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.path("out", "Default: WORK/report.html", required=False)

"""The arguments of the commands that run a whole recipe."""

from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import command


def recipe_options(parser: Parser) -> None:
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

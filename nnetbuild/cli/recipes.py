"""The commands `run` and `demo`."""

from argparse import Namespace
from pathlib import Path

from nnetbuild.recipe.settings import read_recipe
from nnetbuild.recipe.stages import run_recipe
from nnetbuild.search.scoring import Score

_DEMO_RECIPE = Path(__file__).parents[1] / "demo" / "recipe.yaml"


def run_demo(arguments: Namespace) -> None:
    _run(_DEMO_RECIPE, arguments)


def run_run(arguments: Namespace) -> None:
    _run(arguments.recipe, arguments)


def _run(path: Path, arguments: Namespace) -> None:
    flags = {name: getattr(arguments, name) for name in ("seed", "device", "threads")}
    overrides = [
        *arguments.set,
        *(f"{k}={value}" for k, value in flags.items() if value is not None),
    ]
    recipe = read_recipe(path, arguments.dir, overrides)
    results = run_recipe(
        recipe, arguments.dir, arguments.stage, arguments.stop_stage, force=arguments.force
    )
    if results and "wer" in results:
        print(f"{Score.from_json(results)} {recipe.note}".rstrip())

"""The commands `run`, `demo` and `submit`."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

from nnetbuild.cli.arguments import given
from nnetbuild.cli.jobs import follow
from nnetbuild.jobs.resources import choose_resources
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.recipe.settings import Recipe, read_recipe
from nnetbuild.recipe.stages import run_recipe
from nnetbuild.search.scoring import Score
from nnetbuild.submit.submission import submit

log = logging.getLogger(__name__)

_DEMO_RECIPE = Path(__file__).parents[1] / "demo" / "recipe.yaml"


def run_demo(arguments: Namespace) -> None:
    _run(_DEMO_RECIPE, arguments)


def run_run(arguments: Namespace) -> None:
    _run(arguments.recipe, arguments)


def run_submit(arguments: Namespace) -> None:
    recipe = _read(arguments.recipe, arguments)
    cluster = choose_resources(recipe.cluster, given(arguments, ClusterSettings), arguments.recipe)
    stages = arguments.stage, arguments.stop_stage
    job = submit(
        recipe,
        arguments.dir,
        cluster,
        *stages,
        force=arguments.force,
        name=arguments.name,
        allow_pipes=not arguments.no_pipes,
    )
    log.info("submitted (%s %s); the logs are in %s", cluster.backend, job.id, job.folder)
    print(job.name, flush=True)
    if arguments.wait:
        follow(job, sys.stderr)


def _read(path: Path, arguments: Namespace) -> Recipe:
    flags = {name: getattr(arguments, name) for name in ("seed", "device", "threads")}
    overrides = [
        *arguments.set,
        *(f"{k}={value}" for k, value in flags.items() if value is not None),
    ]
    return read_recipe(path, arguments.dir, overrides)


def _run(path: Path, arguments: Namespace) -> None:
    recipe = _read(path, arguments)
    results = run_recipe(
        recipe, arguments.dir, arguments.stage, arguments.stop_stage, force=arguments.force
    )
    if results and "wer" in results:
        print(f"{Score.from_json(results)} {recipe.note}".rstrip())

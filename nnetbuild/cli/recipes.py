"""The commands `run`, `demo` and `submit`."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

from nnetbuild.cli.arguments import given
from nnetbuild.cli.jobs import follow
from nnetbuild.errors import InputError
from nnetbuild.jobs import control
from nnetbuild.jobs.resources import choose_resources
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.parallel.team import Team
from nnetbuild.recipe.running import run_recipe
from nnetbuild.recipe.settings import Recipe, read_recipe
from nnetbuild.search.scoring import Score
from nnetbuild.submit.submission import checked_request

log = logging.getLogger(__name__)

_DEMO_RECIPE = Path(__file__).parents[1] / "demo" / "recipe.yaml"


def run_demo(arguments: Namespace, team: Team) -> None:
    """Run the recipe that comes with the package."""
    _run_and_print(_DEMO_RECIPE, arguments, team)


def run_run(arguments: Namespace, team: Team) -> None:
    """Run a user's recipe."""
    _run_and_print(arguments.recipe, arguments, team)


def run_submit(arguments: Namespace) -> None:
    """Hand a recipe to a cluster back end, and print the job's name."""
    if arguments.dry_run and arguments.wait:
        raise InputError("give --dry-run or --wait, not both", "nnetbuild submit")
    recipe = _read_with_overrides(arguments.recipe, arguments)
    cluster = choose_resources(recipe.cluster, given(arguments, ClusterSettings), arguments.recipe)
    request = checked_request(
        recipe,
        arguments.dir,
        cluster,
        arguments.stage,
        arguments.stop_stage,
        force=arguments.force,
        name=arguments.name,
        allow_pipes=arguments.allow_pipes,
    )
    if arguments.dry_run:
        print(control.describe(request), end="")
        return
    job = control.start(request)
    log.info("submitted (%s %s); the logs are in %s", cluster.backend, job.id, job.folder)
    print(job.name, flush=True)
    if arguments.wait:
        follow(job, sys.stderr)


def _read_with_overrides(path: Path, arguments: Namespace) -> Recipe:
    overrides = list(arguments.set)
    for key in ("seed", "device", "threads"):
        if getattr(arguments, key) is not None:
            overrides.append(f"{key}={getattr(arguments, key)}")
    return read_recipe(path, arguments.dir, overrides)


def _run_and_print(path: Path, arguments: Namespace, team: Team) -> None:
    recipe = _read_with_overrides(path, arguments)
    results = run_recipe(
        recipe,
        arguments.dir,
        team,
        first=arguments.stage,
        last=arguments.stop_stage,
        force=arguments.force,
        allow_pipes=arguments.allow_pipes,
    )
    if results and "wer" in results:
        print(f"{Score.from_json(results)} {recipe.note}".rstrip())
        if "rescored" in results:
            print(f"{Score.from_json(results['rescored'])} rescored")

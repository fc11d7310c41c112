"""Running a recipe in a work directory, or only checking that it could run."""

import logging
from pathlib import Path
from typing import Any

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.local_paths import with_local_paths
from nnetbuild.io.atomic import owned_directory, write_json
from nnetbuild.io.records import blaming, read_record
from nnetbuild.parallel.devices import use_threads
from nnetbuild.parallel.team import ALONE, Team
from nnetbuild.recipe.checks import check_source_files
from nnetbuild.recipe.corpus_outline import OutlineCache
from nnetbuild.recipe.runner import STAMPS_FOLDER, Runner
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recipe.stages import Stages
from nnetbuild.report.page import REPORT_FILE, write_report
from nnetbuild.search.scoring import Score

log = logging.getLogger(__name__)

_RESULTS_FILE = "results.json"
_FURTHER_DECODINGS = ("held_out", "greedy")


def run_recipe(
    recipe: Recipe,
    work: Path,
    team: Team,
    *,
    first: str | None = None,
    last: str | None = None,
    force: bool = False,
    allow_pipes: bool = False,
) -> dict[str, Any] | None:
    """Run the stages from `first` to `last`, which are numbers or names.

    Return the contents of results.json, if the run went as far as decoding.
    """
    use_threads(recipe.threads)
    team = team.on_cores(recipe.threads)
    work = work.absolute()
    runner, outlines = _runner_of(recipe, work, team, allow_pipes)
    chosen = runner.positions(first, last)
    with owned_directory(work):
        outlines.save()
        stale = runner.run(chosen, force=force)
        if not runner.reaches_end(chosen):
            return None
        results = _decoding_results(work / "decode")
        if recipe.data.rescore_lm:
            results["rescored"] = _decoding_results(work / "decode_rescored")
        results |= {"out_of_date": stale} if stale else {"seed": recipe.seed}
        results |= {"note": recipe.note, "cpu_seconds": runner.cpu_seconds()}
        write_json(work / _RESULTS_FILE, results)
        write_report(work, work / REPORT_FILE)
        log.info("the report is %s", work / REPORT_FILE)
        return results


def check_before_queueing(
    recipe: Recipe, work: Path, first: str | None, last: str | None, *, allow_pipes: bool
) -> None:
    """Raise an InputError for any mistake that can be found without running a stage."""
    runner, _ = _runner_of(recipe, work, ALONE, allow_pipes)
    start = runner.positions(first, last).start
    if start > 0:
        runner.run(range(start, start))  # Runs nothing, but refuses if an earlier stage never ran.
        return
    for data in dict.fromkeys((recipe.data.train, recipe.data.test)):
        is_local = data.is_file() or (data / "wav.scp").exists() or (data / "feats.scp").exists()
        if is_local:
            check_source_files(read_corpus(data, allow_pipes=allow_pipes))


def _runner_of(
    recipe: Recipe, work: Path, team: Team, allow_pipes: bool
) -> tuple[Runner, OutlineCache]:
    inputs_of_all = [recipe.net, recipe.net_config, recipe.train_ivectors, recipe.test_ivectors]
    team.call_others(_fetch_side_files, inputs_of_all)
    recipe = with_local_paths(recipe)
    cache = OutlineCache(recipe.data.train, work / STAMPS_FOLDER, allow_pipes=allow_pipes)
    stages = Stages(recipe, cache.outline, work, team, allow_pipes=allow_pipes)
    return Runner(stages.in_order(), work, summary=work / _RESULTS_FILE, team=team), cache


def _fetch_side_files(team: Team, inputs: list[Any]) -> None:
    """Put those inputs that lie in a shard set in this worker's cache, which may be its own."""
    with_local_paths(inputs)


def _decoding_results(folder: Path) -> dict[str, Any]:
    """Return the test set's results, with the error rate of each further decoding."""
    results = read_record(folder / _RESULTS_FILE)
    if "wer" in results:
        with blaming(folder / _RESULTS_FILE):
            str(Score.from_json(results))  # As it will be printed.
    for name in _FURTHER_DECODINGS:
        path = folder / name / _RESULTS_FILE
        if path.exists():
            results[f"{name}_wer"] = read_record(path).get("wer")
    return results

"""Finding a recipe's mistakes before it is queued, and not after hours of waiting."""

import os
from pathlib import Path

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.side_files import with_local_paths
from nnetbuild.errors import InputError
from nnetbuild.io.tables import entry_file
from nnetbuild.recipe.runner import Runner
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recipe.stages import Stages


def check_before_queueing(
    recipe: Recipe, work: Path, first: str | None, last: str | None, *, allow_pipes: bool
) -> None:
    stages = Stages(with_local_paths(recipe), work).all()
    runner = Runner(stages, work, summary=work / "results.json")
    start = runner.position(first or "0", "--stage")
    if last and runner.position(last, "--stop-stage") < start:
        raise InputError(f"--stop-stage {last} comes before --stage {first or 0}")
    if start > 0:
        runner.run(start, -1)  # Runs nothing, but refuses if an earlier stage was never run.
        return
    for data in dict.fromkeys((recipe.data.train, recipe.data.test)):
        if data.is_file() or any((data / name).exists() for name in ("wav.scp", "feats.scp")):
            _check_files(data)


def _check_files(data: Path) -> None:
    """The audio and archives that a manifest or a data directory points to."""
    found = set()
    for utterance in read_corpus(data).utterances:
        file = utterance.audio.source if utterance.audio else entry_file(utterance.features or "")
        if isinstance(file, Path) and file not in found and not os.path.exists(file):
            raise InputError(f"{utterance.subject}: there is no file {file}", utterance.place)
        found.add(file)

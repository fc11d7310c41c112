"""How `--stage` and `--stop-stage` choose among stages, which here only write a file."""

import itertools
import tempfile
from pathlib import Path

import pytest

from nnetbuild.errors import InputError
from nnetbuild.recipe.runner import Runner, Stage

NUMBERED = {"features": 0, "align": 1, "train": 2, "decode": 3}
WITH_INSERTION = {"features": 0, "align": 1, "ivectors": None, "train": 2, "decode": 3}


class MadeUpRecipe:
    """Stages with these names and numbers, in a new work directory inside `parent`."""

    def __init__(self, numbers, parent):
        self._work = Path(tempfile.mkdtemp(dir=parent))
        self._names_run = []
        stages = [self._stage(name, number) for name, number in numbers.items()]
        self.runner = Runner(stages, self._work, summary=self._work / "results.json")

    def run(self, first=None, last=None):
        """Run the chosen stages, even unchanged ones, and return their names."""
        self._names_run = []
        self.runner.run(self.runner.positions(first, last), force=True)
        return self._names_run

    def _stage(self, name, number):
        def run():
            self._names_run.append(name)
            (self._work / name).mkdir()
            (self._work / name / "result").touch()

        return Stage(name=name, number=number, output=name, run=run, settings=None, inputs=list)


def finished(numbers, parent):
    recipe = MadeUpRecipe(numbers, parent)
    assert recipe.run() == list(numbers)
    return recipe


@pytest.fixture(params=[NUMBERED, WITH_INSERTION], ids=["numbered", "with an insertion"])
def recipe(request, tmp_path):
    return finished(request.param, tmp_path)


def numbers_of(names):
    return [NUMBERED[name] for name in names if name in NUMBERED]


def test_numbers_choose_what_they_did_in_the_first_release(recipe):
    """There, a number was a position in the list. Only a `--stage` past its end was refused."""
    for first, last in itertools.product([None, *range(-3, 4)], [None, *range(-3, 6)]):
        choice = [None if number is None else str(number) for number in (first, last)]
        start = first or 0
        stop = 3 if last is None else last
        if stop < start:
            with pytest.raises(
                InputError, match=f"--stop-stage {last} comes before --stage {start}"
            ):
                recipe.run(*choice)
        else:
            assert numbers_of(recipe.run(*choice)) == [n for n in range(4) if start <= n <= stop]
            assert recipe.runner.reaches_end(recipe.runner.positions(*choice)) == (stop >= 3)


@pytest.mark.parametrize("number", ["4", "100"])
def test_a_stage_past_the_last_is_refused(number, recipe):
    with pytest.raises(InputError, match=f"--stage {number}: the last stage is 3, decode"):
        recipe.run(number)


def test_names_and_numbers_mix(recipe):
    assert recipe.run("-1", "features") == ["features"]
    assert recipe.run("train", "100") == ["train", "decode"]
    assert recipe.run("1", "align") == ["align"]
    for first, last in (("features", "-1"), ("train", "1"), ("2", "align"), ("decode", "train")):
        with pytest.raises(InputError, match=f"--stop-stage {last} comes before --stage {first}"):
            recipe.run(first, last)


def test_a_stage_without_a_number_is_chosen_by_name(tmp_path):
    recipe = finished(WITH_INSERTION, tmp_path)
    assert recipe.run("ivectors") == ["ivectors", "train", "decode"]
    assert recipe.run(None, "ivectors") == ["features", "align", "ivectors"]
    assert recipe.run("ivectors", "ivectors") == ["ivectors"]
    assert recipe.run("train") == ["train", "decode"]
    with pytest.raises(InputError, match="did you mean 'ivectors'"):
        recipe.run("ivector")


@pytest.mark.parametrize("number", range(3))
def test_stopping_and_going_on_with_the_next_number_leaves_nothing_out(number, tmp_path):
    recipe = MadeUpRecipe(WITH_INSERTION, tmp_path)
    assert recipe.run(None, str(number)) + recipe.run(str(number + 1)) == list(WITH_INSERTION)


def test_a_stage_without_a_number_is_named_when_it_has_not_been_run(tmp_path):
    recipe = MadeUpRecipe(WITH_INSERTION, tmp_path)
    recipe.run(None, "1")
    with pytest.raises(InputError, match="stage ivectors has not been run; use --stage ivectors"):
        recipe.run("train")

"""The directory that `adapt` writes. `model` appears in it last, and whole."""

import shutil
from pathlib import Path

from nnetbuild.adapt.outcome import Outcome
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import copy_present
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.layouts import holds_model


class Workplace:
    """The paths in `--dir`, and what a run does with those that an earlier one left."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "model"
        self._outcome = root / "adaptation.json"
        self._unfinished = root / ".adapting"

    def check_apart_from(self, original: ModelDirectory) -> None:
        """Refuse a directory in which writing would touch the original, or another model."""
        root, source = self.root.resolve(), original.root.resolve()
        holders = (folder.resolve() for folder in (self.model, self._unfinished))
        if root.is_relative_to(source) or any(map(source.is_relative_to, holders)):
            raise InputError("this would change the original; choose another --dir", self.root)
        if holds_model(self.root):
            raise InputError("this is another model's directory; choose another --dir", self.root)

    def finished(self, inputs: str) -> Outcome | None:
        """Return the outcome, if a run with these inputs has finished. Another's is refused."""
        if not self.model.exists():
            return None
        outcome = Outcome.read(self._outcome) if self._outcome.exists() else None
        if not outcome or outcome.inputs != inputs:
            problem = "this was made from other inputs or options; move it, or choose another --dir"
            raise InputError(problem, self.model)
        self._remove(self._unfinished)
        return outcome

    def begin(self, inputs: str) -> Path:
        """Return the folder for a run's own files. It has those of a killed run of these inputs."""
        folder = self._unfinished / inputs
        if not folder.exists():
            self._remove(self._unfinished)
            folder.mkdir(parents=True)
        return folder

    def finish(self, model: Path, outcome: Outcome, reports: Path) -> None:
        """Put the finished model in its place, with the files of the folder `reports` beside it."""
        copy_present([path.name for path in reports.glob("*")], reports, self.root)
        outcome.write(self._outcome)
        model.rename(self.model)
        self._remove(self._unfinished)

    @staticmethod
    def _remove(folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder)

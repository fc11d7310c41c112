"""Running stages in order, each only if what it depends on has changed.

A stage's stamp, `WORK/.stages/NAME.json`, holds a fingerprint of its settings and of the contents
of its inputs. Earlier stages' outputs are inputs like any other, so a change spreads by itself.
Once the stage has run, the stamp also lists whatever else it read, which version 1 did not, and
once it has finished, its files. The result that a stage replaces is kept in `WORK/.backup/NAME`,
and comes back if its settings do.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.atomic import write_json
from nnetbuild.io.confinement import require_inside
from nnetbuild.io.reads import noting_reads
from nnetbuild.model_dir.layouts import CHECKPOINTS_FOLDER
from nnetbuild.parallel.team import ALONE, Team
from nnetbuild.piecework.kept import KEPT_FOLDER
from nnetbuild.recipe.file_hashes import FileHashes
from nnetbuild.recipe.further_inputs import FurtherInputs

log = logging.getLogger(__name__)

STAMP_VERSION = 2
STAMPS_FOLDER = ".stages"
_BACKUP_STAMP = "stamp.json"

Stamp = dict[str, Any]  # Empty if the stage has never been started.


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a recipe, with all that decides whether it must run again."""

    name: str
    number: int | None = None  # For `--stage N`. Scripts rely on it, so it never changes.
    output: str  # The folder of WORK that this stage alone writes.
    run: Callable[[], object]
    settings: object  # Anything that JSON can hold.
    inputs: Callable[[], Iterable[Path | str]]  # Files, or folders whose files all count.
    in_settings: Sequence[Path] = ()  # Files of which `settings` has all that counts.
    resumes: bool = False  # Whether it can go on from what an interrupted run left.
    replaced_by: Path | None = None  # The user's own files, which make the stage unnecessary.
    needed: bool = True  # Whether this kind of training has the stage at all.

    @property
    def title(self) -> str:
        """The stage as messages name it."""
        if self.number is None:
            return f"stage {self.name}"
        return f"stage {self.number} ({self.name})"


class _State(NamedTuple):
    """What a stage depends on, as it is now."""

    fingerprint: str
    further: FurtherInputs

    def fits(self, stamp: Stamp) -> bool:
        """Whether the run that left this stamp had the same settings, and read the same."""
        if stamp.get("fingerprint") != self.fingerprint:
            return False
        try:
            changed = self.further.changed(stamp.get("reads", ()))
        except (LookupError, TypeError):  # The stamp is damaged.
            return False
        return changed is None


class Runner:
    """Runs stages in `work`. `summary` is a file that running any of them makes out of date."""

    def __init__(
        self, stages: Sequence[Stage], work: Path, summary: Path, team: Team = ALONE
    ) -> None:
        self._team = team
        self._stages = stages
        self._highest_number = max(stage.number or 0 for stage in stages)
        self._work = work
        self._summary = summary
        self._hashes = FileHashes(work / STAMPS_FOLDER / "hashes.jsonl")

    def positions(self, first: str | None, last: str | None) -> range:
        """Return the positions in the list of stages that `--stage` and `--stop-stage` choose.

        A stage without a number goes with the next that has one, so that stopping after N and
        then starting at N + 1 leaves nothing out.
        """
        start = self._start(first) if first else 0
        stop = self._stop(last) if last else len(self._stages)
        is_backward = stop <= start
        if first and last and _is_number(first) and _is_number(last):
            is_backward = int(last) < int(first)  # Negative numbers all have the position 0.
        if is_backward:
            raise InputError(f"--stop-stage {last} comes before --stage {first or 0}")
        return range(start, stop)

    def reaches_end(self, chosen: range) -> bool:
        """Whether these positions include the last stage that is needed."""
        return not any(stage.needed for stage in self._stages[chosen.stop :])

    def run(self, chosen: range, *, force: bool = False) -> list[str]:
        """Run the chosen stages, and return the names of earlier ones that are out of date."""
        stale = []
        for position, stage in enumerate(self._stages):
            if not stage.needed:
                if stage.number is not None:  # A gap in the numbers would look like a fault.
                    log.info("%s: not needed", stage.title)
            elif stage.replaced_by:
                log.info("%s: using %s", stage.title, stage.replaced_by)
            elif position < chosen.start:
                if not self._check_skipped(stage):
                    stale.append(stage.name)
            elif position in chosen:
                self._bring_up_to_date(stage, force)
        self._hashes.save()
        return stale

    def cpu_seconds(self) -> dict[str, float]:
        """Return the CPU time that each stage in use took when it last ran."""
        used = [stage for stage in self._stages if stage.needed and not stage.replaced_by]
        return {stage.name: self._stamp(stage).get("cpu_seconds", 0.0) for stage in used}

    def _start(self, first: str) -> int:
        if not _is_number(first):
            return self._position_of(first, "--stage")
        final = [stage for stage in self._stages if stage.number is not None][-1]
        if int(first) > self._highest_number:
            raise InputError(f"--stage {first}: the last stage is {final.number}, {final.name}")
        return self._position_after(int(first) - 1)

    def _stop(self, last: str) -> int:
        if not _is_number(last):
            return self._position_of(last, "--stop-stage") + 1
        if int(last) > self._highest_number:
            return len(self._stages)
        return self._position_after(int(last))

    def _position_of(self, name: str, flag: str) -> int:
        names = [stage.name for stage in self._stages]
        if name not in names:
            raise InputError(f"{flag}: there is no stage {quoted(name)}{suggestion(name, names)}")
        return names.index(name)

    def _position_after(self, number: int) -> int:
        """Return the position that follows every stage with this number or a lower one."""
        following = [
            position + 1
            for position, stage in enumerate(self._stages)
            if stage.number is not None and stage.number <= number
        ]
        return max(following, default=0)

    def _check_skipped(self, stage: Stage) -> bool:
        """Return whether a stage that `--stage` skips is up to date. It must have been run."""
        if not self._is_whole(stage):
            choice = stage.name if stage.number is None else stage.number
            raise InputError(f"{stage.title} has not been run; use --stage {choice}", self._work)
        if self._present_state(stage).fits(self._stamp(stage)):
            return True
        log.warning(
            "%s is out of date, but --stage skips it; its new settings or inputs have no effect",
            stage.title,
        )
        return False

    def _bring_up_to_date(self, stage: Stage, force: bool) -> None:
        stamp, folder = self._stamp(stage), self._work / stage.output
        state = self._present_state(stage)
        is_unchanged = not force and state.fits(stamp)
        if is_unchanged and self._is_whole(stage):
            log.info("%s: unchanged, skipped", stage.title)
            return
        log.info("%s", stage.title)
        for changed_folder in (self._stamp_path(stage).parent, self._backup(stage)):
            require_inside(changed_folder)
        if stamp:
            self._summary.unlink(missing_ok=True)
        elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(
                "no recipe made this, and the recipe would replace it; move it, or choose "
                "another --dir",
                folder,
            )
        if not (is_unchanged and stage.resumes):
            backup_stamp = _read_stamp(self._backup(stage) / _BACKUP_STAMP)
            if not force and state.fits(backup_stamp):
                self._swap_with_backup(stage)
                if self._is_whole(stage):
                    log.info("restored the result that these settings gave before")
                    return
            else:
                self._clear(stage, stamp, has_backup=bool(backup_stamp), force=force)
        self._run_and_stamp(stage, state)

    def _clear(self, stage: Stage, stamp: Stamp, *, has_backup: bool, force: bool) -> None:
        """Make way for a new result, keeping the old one if it is worth more than the backup."""
        folder = self._work / stage.output
        has_finished = "files" in stamp
        if has_finished or (stamp and stage.resumes and not has_backup):
            shutil.rmtree(self._backup(stage), ignore_errors=True)
            self._swap_with_backup(stage)
            log.info("its old result is kept in %s", self._backup(stage))
        elif folder.exists():
            # The fingerprint goes first, because a half-deleted folder must not resume.
            write_json(self._stamp_path(stage), {"version": STAMP_VERSION})
            _empty(folder, spared=None if force else KEPT_FOLDER)  # Pieces know if they fit.

    def _run_and_stamp(self, stage: Stage, state: _State) -> None:
        folder = self._work / stage.output
        require_inside(folder)
        stamp: Stamp = {"version": STAMP_VERSION, "fingerprint": state.fingerprint}
        write_json(self._stamp_path(stage), stamp)
        self._hashes.release()
        started = _cpu_time()
        with noting_reads() as reads:
            try:
                stage.run()
                self._team.collect_reads()
            finally:  # An interrupted stage, too, may go on only if these stay the same.
                stamp["reads"] = state.further.entries(reads, [folder, *stage.in_settings])
                write_json(self._stamp_path(stage), stamp)
        files = [str(file.relative_to(folder)) for file in _files_in(folder)]
        seconds = round(_cpu_time() - started, 1)
        write_json(self._stamp_path(stage), stamp | {"files": files, "cpu_seconds": seconds})

    def _stamp_path(self, stage: Stage) -> Path:
        return self._work / STAMPS_FOLDER / f"{stage.name}.json"

    def _backup(self, stage: Stage) -> Path:
        return self._work / ".backup" / stage.name

    def _swap_with_backup(self, stage: Stage) -> None:
        """Exchange a stage's folder and stamp with those in its backup, if there are any."""
        backup = self._backup(stage)
        leaving = backup.with_suffix(".leaving")
        shutil.rmtree(leaving, ignore_errors=True)
        leaving.mkdir(parents=True)
        places = {stage.output: self._work / stage.output, _BACKUP_STAMP: self._stamp_path(stage)}
        for name, place in places.items():
            if place.exists():
                shutil.move(place, leaving / name)
        for name, place in reversed(places.items()):
            if (backup / name).exists():
                shutil.move(backup / name, place)
        leaving.replace(backup)

    def _stamp(self, stage: Stage) -> Stamp:
        return _read_stamp(self._stamp_path(stage))

    def _is_whole(self, stage: Stage) -> bool:
        """Whether it finished, and still has its files. Checkpoints may be deleted freely."""
        files = self._stamp(stage).get("files")
        folder = self._work / stage.output
        return files is not None and all((folder / name).exists() for name in files)

    def _present_state(self, stage: Stage) -> _State:
        digest = hashlib.sha256(json.dumps(stage.settings, sort_keys=True, default=str).encode())
        files: list[Path | str] = []
        for path in stage.inputs():
            files += _files_in(Path(path)) if os.path.isdir(path) else [path]
        for file in files:
            digest.update(f"{self._hashes.of(file)}\n".encode())
        self._hashes.save()
        return _State(digest.hexdigest(), FurtherInputs(self._work, files, self._hashes))


def _is_number(choice: str) -> bool:
    return choice.removeprefix("-").isdecimal()


def _read_stamp(path: Path) -> Stamp:
    """Return a stamp. A damaged one counts as that of a stage that did not finish."""
    if not path.exists():
        return {}
    try:
        stamp: Stamp = json.loads(path.read_bytes())
        if stamp["version"] > STAMP_VERSION:
            raise InputError("a newer nnetbuild made this directory; upgrade to use it", path)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return {"version": STAMP_VERSION}
    return stamp


def _files_in(folder: Path) -> list[Path]:
    """Return the files below a folder, but for hidden ones and checkpoints."""

    def counts(file: Path) -> bool:
        parts = file.relative_to(folder).parts
        return not any(part.startswith(".") or part == CHECKPOINTS_FOLDER for part in parts)

    return [file for file in sorted(folder.rglob("*")) if file.is_file() and counts(file)]


def _empty(folder: Path, spared: str | None) -> None:
    require_inside(folder)
    for path in folder.iterdir():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif path.name != spared:
            shutil.rmtree(path)


def _cpu_time() -> float:
    """Return the CPU seconds of this process and its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system

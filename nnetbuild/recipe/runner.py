"""Running stages in order, each only if what it depends on has changed.

A stage's stamp, `WORK/.stages/NAME.json`, holds a fingerprint of its settings and of the contents
of its inputs. Earlier stages' outputs are inputs like any other, so a change spreads by itself.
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
from typing import Any

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.atomic import write_json
from nnetbuild.recipe.file_hashes import FileHashes

log = logging.getLogger(__name__)

STAMP_VERSION = 1


@dataclass(frozen=True)
class Stage:
    name: str
    output: str  # The folder of WORK that this stage alone writes.
    run: Callable[[], object]
    settings: object
    inputs: Callable[[], Iterable[Path]]  # Files, or folders whose files all count.
    resumes: bool = False  # Whether it can go on from what an interrupted run left.
    replaced_by: Path | None = None  # The user's own files, which make the stage unnecessary.
    needed: bool = True  # Whether this kind of training has the stage at all.


class Runner:
    def __init__(self, stages: Sequence[Stage], work: Path, summary: Path) -> None:
        """`summary` is a file that any stage's running makes out of date."""
        self._stages, self._work, self._summary = stages, work, summary
        self._hashes = FileHashes(work / ".stages/hashes.json")

    def position(self, stage: str, flag: str) -> int:
        names = [known.name for known in self._stages]
        if stage.removeprefix("-").isdecimal():
            if int(stage) >= len(names) and flag == "--stage":
                raise InputError(f"{flag} {stage}: the last stage is {len(names) - 1}, {names[-1]}")
            return int(stage)
        if stage not in names:
            raise InputError(f"{flag}: there is no stage {quoted(stage)}{suggestion(stage, names)}")
        return names.index(stage)

    def run(self, first: int, last: int, *, force: bool = False) -> list[str]:
        """Return the stages before `first` that are out of date."""
        stale = []
        for number, stage in enumerate(self._stages):
            if not stage.needed:
                log.info("stage %d (%s): not needed", number, stage.name)
            elif stage.replaced_by:
                log.info("stage %d (%s): using %s", number, stage.name, stage.replaced_by)
            elif number < first:
                if not self._is_whole(stage):
                    raise InputError(
                        f"stage {number} ({stage.name}) has not been run; use --stage {number}",
                        self._work,
                    )
                if self._stamp(stage)["fingerprint"] != self._fingerprint(stage):
                    stale.append(stage.name)
                    log.warning(
                        "stage %d (%s) is out of date, but --stage skips it; "
                        "its new settings or inputs have no effect",
                        *(number, stage.name),
                    )
            elif number <= last:
                self._run_stage(number, stage, force)
        return stale

    def cpu_seconds(self) -> dict[str, float]:
        used = [stage for stage in self._stages if stage.needed and not stage.replaced_by]
        return {stage.name: self._stamp(stage).get("cpu_seconds", 0.0) for stage in used}

    def _run_stage(self, number: int, stage: Stage, force: bool) -> None:
        stamp, folder = self._stamp(stage), self._work / stage.output
        fingerprint = self._fingerprint(stage)
        unchanged = stamp.get("fingerprint") == fingerprint and not force
        if unchanged and self._is_whole(stage):
            log.info("stage %d (%s): unchanged, skipped", number, stage.name)
            return
        log.info("stage %d (%s)", number, stage.name)
        if not stamp and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(
                "no recipe made this, and the recipe would replace it; move it, or choose "
                "another --dir",
                folder,
            )
        if stamp:
            self._summary.unlink(missing_ok=True)
        if not (unchanged and stage.resumes):
            previous = self._read_stamp(self._backup(stage) / "stamp.json")
            if previous.get("fingerprint") == fingerprint and not force:
                self._swap_with_backup(stage)
                if self._is_whole(stage):
                    log.info("restored the result that these settings gave before")
                    return
            elif "files" in stamp or (stamp and stage.resumes and not previous):
                shutil.rmtree(self._backup(stage), ignore_errors=True)
                self._swap_with_backup(stage)
                log.info("its old result is kept in %s", self._backup(stage))
            elif folder.exists():
                # A half-deleted folder must not resume.
                write_json(self._stamp_path(stage), {"version": STAMP_VERSION})
                shutil.rmtree(folder)
        stamp = {"version": STAMP_VERSION, "fingerprint": fingerprint}
        write_json(self._stamp_path(stage), stamp)
        started = _cpu_time()
        stage.run()
        files = [str(file.relative_to(folder)) for file in _files_in(folder)]
        seconds = round(_cpu_time() - started, 1)
        write_json(self._stamp_path(stage), stamp | {"files": files, "cpu_seconds": seconds})

    def _stamp_path(self, stage: Stage) -> Path:
        return self._work / ".stages" / f"{stage.name}.json"

    def _backup(self, stage: Stage) -> Path:
        return self._work / ".backup" / stage.name

    def _swap_with_backup(self, stage: Stage) -> None:
        """Exchange a stage's folder and stamp with those in its backup, if there are any."""
        backup, leaving = self._backup(stage), self._backup(stage).with_suffix(".leaving")
        shutil.rmtree(leaving, ignore_errors=True)
        leaving.mkdir(parents=True)
        places = {stage.output: self._work / stage.output, "stamp.json": self._stamp_path(stage)}
        for name, place in places.items():
            if place.exists():
                shutil.move(place, leaving / name)
        for name, place in reversed(places.items()):
            if (backup / name).exists():
                shutil.move(backup / name, place)
        leaving.replace(backup)

    def _stamp(self, stage: Stage) -> dict[str, Any]:
        return self._read_stamp(self._stamp_path(stage))

    def _read_stamp(self, path: Path) -> dict[str, Any]:
        if not path.exists():
            return {}
        try:
            stamp: dict[str, Any] = json.loads(path.read_bytes())
            if stamp["version"] > STAMP_VERSION:
                raise InputError("a newer nnetbuild made this directory; upgrade to use it", path)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            return {"version": STAMP_VERSION}
        return stamp

    def _is_whole(self, stage: Stage) -> bool:
        """Whether it finished, and still has its files. Checkpoints may be deleted freely."""
        files = self._stamp(stage).get("files")
        folder = self._work / stage.output
        return files is not None and all((folder / name).exists() for name in files)

    def _fingerprint(self, stage: Stage) -> str:
        digest = hashlib.sha256(json.dumps(stage.settings, sort_keys=True, default=str).encode())
        for path in stage.inputs():
            for file in _files_in(path) if os.path.isdir(path) else [path]:
                digest.update(f"{self._hashes.of(file)}\n".encode())
        self._hashes.save()
        return digest.hexdigest()


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files and checkpoints."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and not any(p.startswith(".") or p == "checkpoints" for p in file.relative_to(folder).parts)
    ]


def _cpu_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system

"""Finding a job by its name, from any directory, through a folder of links to the jobs' folders."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.jobs.record import JOBS_FOLDER, RECORD_FILE, Job

_MAX_NAME_BYTES = 200
_MAX_DEFAULT_STEM_LENGTH = 40


def job_folders() -> dict[str, Path]:
    """Return the folders of the user's jobs by name, without those that were deleted."""
    return {link.name: link.resolve() for link in _links_folder().glob("*") if _holds_job(link)}


def find_job(name: str) -> Job:
    """Return the job with this name. The path of its folder also works, as for somebody else's."""
    for folder in (_links_folder() / name, Path(name)):
        if _holds_job(folder):
            return Job.read(folder.resolve())
    hint = suggestion(name, job_folders(), list_all=False) or "; 'nnetbuild status' lists them"
    raise InputError(f"there is no job {quoted(name)}{hint}", "nnetbuild")


def check_name(name: str) -> None:
    """Raise InputError unless `name` can be both a folder's name and a command's argument."""
    is_plain = name.isprintable() and name == name.strip() and "/" not in name
    starts_well = name != "" and not name.startswith((".", "-"))
    if not (is_plain and starts_well) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(
            f"{quoted(name)} cannot name a job; use one short line without '/', that starts "
            "with neither '.' nor '-'",
            "--name",
        )


def claim_name(name: str | None, work: Path) -> Path:
    """Make and link a new job's folder, and return it. The default name is `work`'s, numbered."""
    candidates = [name] if name else _default_names(work)
    for candidate in candidates:
        folder = work / JOBS_FOLDER / candidate
        if _try_to_claim(folder, work):
            return folder
    raise InputError(f"there is already a job {quoted(name or '')}; choose another", "--name")


def release_name(name: str) -> None:
    """Free a job's name for another job. Its folder stays."""
    (_links_folder() / name).unlink(missing_ok=True)


def stand_in_for(work: Path) -> Path:
    """Return the folder that holds the records of jobs in a `work` that this machine lacks."""
    return _links_folder().with_name("remote") / os.path.normpath(work).lstrip("/")


def _links_folder() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state_home, "nnetbuild/jobs")


def _holds_job(folder: Path) -> bool:
    return os.path.isfile(folder / RECORD_FILE)  # Unlike Path.is_file, this never raises.


def _default_names(work: Path) -> Iterator[str]:
    plain_name = re.sub(r"[^\w.-]+", "_", work.name).lstrip(".-")
    stem = plain_name[:_MAX_DEFAULT_STEM_LENGTH] or "job"
    return (f"{stem}-{number}" for number in itertools.count(1))


def _try_to_claim(folder: Path, work: Path) -> bool:
    """Make `folder` and the link with its name, or return False if another job has either."""
    link = _links_folder() / folder.name
    if os.path.exists(link) or os.path.lexists(folder):
        return False
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"jobs cannot be listed here: {error.strerror}; set XDG_STATE_HOME"
        raise InputError(problem, link.parent) from None
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot be used as a directory: {error.strerror}", work) from None
    if not os.path.exists(link):  # A deleted job may have left a link to nothing.
        link.unlink(missing_ok=True)
    try:
        link.symlink_to(folder)
    except FileExistsError:
        if link.resolve() != folder.resolve():  # Another `submit` was quicker.
            folder.rmdir()
            return False
    return True

"""Finding a job by its name, from any directory: a folder of links to the jobs' own folders."""

import itertools
import os
import re
from pathlib import Path

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.jobs.record import JOBS_FOLDER, RECORD_FILE, Job

_MAX_NAME_BYTES = 200


def _links() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "nnetbuild/jobs")


def job_folders() -> dict[str, Path]:
    """By name, without jobs whose folders were deleted."""
    links = (link for link in _links().glob("*") if os.path.isfile(link / RECORD_FILE))
    return {link.name: link.resolve() for link in links}


def find_job(name: str) -> Job:
    """`name` may also be the job's folder, as for somebody else's job."""
    for folder in (_links() / name, Path(name)):
        if os.path.isfile(folder / RECORD_FILE):
            return Job.read(folder.resolve())
    hint = suggestion(name, job_folders(), list_all=False) or "; 'nnetbuild status' lists them"
    raise InputError(f"there is no job {quoted(name)}{hint}", "nnetbuild")


def check_name(name: str) -> None:
    is_plain = name.isprintable() and name == name.strip() and "/" not in name
    if not is_plain or name[:1] in ".-" or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(
            f"{quoted(name)} cannot name a job; use one short line without '/', that starts "
            "with neither '.' nor '-'",
            "--name",
        )


def claim(name: str | None, work: Path) -> Path:
    """Make and link a new job's folder. The default name is the work directory's, numbered."""
    stem = re.sub(r"[^\w.-]+", "_", work.name).lstrip(".-")[:40] or "job"
    for candidate in [name] if name else (f"{stem}-{number}" for number in itertools.count(1)):
        folder, link = work / JOBS_FOLDER / candidate, _links() / candidate
        if os.path.exists(link) or os.path.lexists(folder):
            continue
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"jobs cannot be listed here: {error.strerror}; set XDG_STATE_HOME"
            raise InputError(problem, link.parent) from None
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot be used as a directory: {error.strerror}", work) from None
        if not os.path.exists(link):  # Its job was deleted.
            link.unlink(missing_ok=True)
        try:
            link.symlink_to(folder)
        except FileExistsError:
            if link.resolve() != folder.resolve():  # Another `submit` was quicker.
                folder.rmdir()
                continue
        return folder
    raise InputError(f"there is already a job {quoted(name or '')}; choose another", "--name")


def release(name: str) -> None:
    (_links() / name).unlink(missing_ok=True)

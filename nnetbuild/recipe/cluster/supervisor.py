"""The program that a job from an earlier release runs when it starts or is requeued."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from nnetbuild.jobs.record import Job
from nnetbuild.jobs.supervisor import main


def _keep_pipes_forbidden(folder: str) -> None:
    """Such a job has `--no-pipes` only in its environment, so put the flag in its command."""
    if os.environ.get("NNETBUILD_NO_PIPES"):
        job = Job.read(Path(folder))
        if "--no-pipes" not in job.command:
            replace(job, command=[*job.command, "--no-pipes"]).write()


if __name__ == "__main__":
    _keep_pipes_forbidden(sys.argv[1])
    sys.exit(main(*sys.argv[1:]))

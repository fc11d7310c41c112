"""Stands in for `nnetbuild` as a job's worker. $STAND_IN has a plan for each rank:

    a number  Exit with this code, once every worker has started.
    wait      Wait for a signal, and then checkpoint.
    once      The same, but finish at once if there is a checkpoint.
    deaf      Wait, and ignore signals.

In the folder of `--dir` it leaves `startedRANK`, which says how it was run, and `checkpointRANK`,
which names the signal.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
STOPPED = 75

RANK = int(os.environ["RANK"])
PLANS = os.environ["STAND_IN"].split()
WORK = Path(sys.argv[sys.argv.index("--dir") + 1])
CHECKPOINT = WORK / f"checkpoint{RANK}"


def handle_stop_signals(handler):
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def checkpoint_and_exit(number, _frame):
    handle_stop_signals(signal.SIG_IGN)
    time.sleep(0.2)  # Long enough to fail a supervisor that does not wait.
    CHECKPOINT.write_text(signal.Signals(number).name)
    sys.exit(STOPPED)


def note_start():
    facts = {"pid": os.getpid(), "arguments": sys.argv[1:], "cwd": os.getcwd()}
    for name, value in os.environ.items():
        if name.endswith(("RANK", "_SIZE")) or name.startswith("MASTER_"):
            facts[name] = value
    partial = WORK / f"partial{RANK}"
    partial.write_text(json.dumps(facts))
    partial.replace(WORK / f"started{RANK}")


def main():
    plan = PLANS[RANK]
    handle_stop_signals(signal.SIG_IGN if plan == "deaf" else checkpoint_and_exit)
    print(f"out {RANK}", flush=True)
    print(f"err {RANK}", file=sys.stderr, flush=True)
    note_start()
    if plan.isdigit():
        while len(list(WORK.glob("started*"))) < len(PLANS):
            time.sleep(0.01)
        sys.exit(int(plan))
    if not (plan == "once" and CHECKPOINT.exists()):
        time.sleep(120)


if __name__ == "__main__":
    main()

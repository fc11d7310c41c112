"""Stands in for `nnetbuild` as a job's worker. $STAND_IN has a word for each rank:

an exit code, `wait` (for a signal, then checkpoint), `once` (wait, unless there is a checkpoint)
or `deaf` (ignore signals).
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

rank, folder = int(os.environ["RANK"]), Path(sys.argv[sys.argv.index("--dir") + 1])
plans = os.environ["STAND_IN"].split()
plan, checkpoint = plans[rank], folder / f"checkpoint{rank}"


def stop(number, _):
    for each in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(each, signal.SIG_IGN)
    time.sleep(0.2)
    checkpoint.write_text(signal.Signals(number).name)
    sys.exit(75)


for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, signal.SIG_IGN if plan == "deaf" else stop)
print(f"out {rank}", flush=True)
print(f"err {rank}", file=sys.stderr, flush=True)
names = [name for name in os.environ if name.endswith(("RANK", "_SIZE")) or "MASTER_" in name]
facts = {"pid": os.getpid(), "arguments": sys.argv[1:], "cwd": os.getcwd()}
(folder / f"partial{rank}").write_text(json.dumps(facts | {n: os.environ[n] for n in names}))
(folder / f"partial{rank}").replace(folder / f"started{rank}")
if plan.isdigit():
    while len(list(folder.glob("started*"))) < len(plans):
        time.sleep(0.01)
    sys.exit(int(plan))
if not (plan == "once" and checkpoint.exists()):
    time.sleep(120)

#!/usr/bin/env python3
"""Run a recipe stage by stage on corpora of two sizes, and compare their time and memory.

The corpora are AN4's recordings, repeated under new ids and speakers, each as a file of its own.
They are short, so there are four times as many for an hour as in LibriSpeech.
"""

import argparse
import json
import subprocess
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import soundfile
from timing import NNETBUILD, ROOT, SHARED, Usage, measure, started, waited_for

TEST_SHARE = 0.05  # Of the hours.
STOPPED_AT = 0.9  # Of the epoch.
FRAMES_IN_AN_HOUR = 360_000
STAGES = ("features", "gmm", "align", "tree", "extractor", "ivectors", "train", "decode")

RECIPE = """\
net: net.xconfig
data: {{train: train, test: test, lexicon: {an4}/lexicon.txt, lm: {an4}/lm.arpa}}
features: {{num_mel_bins: 40, high_freq: -400}}
compress_features: true  # At both sizes.
extractor: {{num_gauss: 64}}
tree: {{leaves: 400}}
train:
  {{objective: lfmmi, phone_lm_order: 2, epochs: 1, minibatch_size: 64, log_steps: 1}}
"""
# Small, so that the handling of the data is a large part of the time and of the memory.
NETWORK = """\
input name=ivector dim=20
input name=input dim=40
relu-batchnorm-layer name=tdnn1 dim=128 input=Append(-3,-2,-1,0,1,2,3,ReplaceIndex(ivector,t,0))
tdnnf-layer name=tdnnf2 dim=128 bottleneck-dim=32 time-stride=3
tdnnf-layer name=tdnnf3 dim=128 bottleneck-dim=32 time-stride=3
output-layer name=output dim=$num_targets include-log-softmax=false
"""


def write_repeated(source: Path, target: Path, hours: float) -> None:
    """Write a data directory that goes through `source` again and again."""
    names = ("wav.scp", "utt2spk", "text")
    columns = [(source / name).read_text().splitlines() for name in names]
    originals = []
    for lines in zip(*columns, strict=True):
        (key, file), (_, speaker), (_, text) = (line.split(None, 1) for line in lines)
        originals.append((key, file, speaker, text, soundfile.info(file).duration))

    rows = []
    seconds_left = 3600 * hours
    for number, (key, file, speaker, text, seconds) in enumerate(cycle(originals)):
        prefix = f"{number // len(originals):04d}"
        link = target / "audio" / prefix / f"{prefix}-{key}.wav"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
        rows.append([f"{prefix}-{key} {value}\n" for value in (link, f"{prefix}-{speaker}", text)])
        seconds_left -= seconds
        if seconds_left <= 0:
            break
    for name, lines in zip(names, zip(*rows, strict=True), strict=True):
        (target / name).write_text("".join(lines))


def prepare(folder: Path, hours: float) -> Path:
    """Return the recipe for a corpus of so many hours."""
    an4, corpus = folder / "an4", folder / f"{hours:g}h"
    if not an4.exists():
        measure(ROOT / "recipes/an4/local/prepare_data.sh", SHARED / "data/an4", an4)
    if not corpus.exists():
        write_repeated(an4 / "train", corpus / "train", hours)
        write_repeated(an4 / "test", corpus / "test", TEST_SHARE * hours)
        (corpus / "net.xconfig").write_text(NETWORK)
        (corpus / "recipe.yaml").write_text(RECIPE.format(an4=an4))
    return corpus / "recipe.yaml"


def last_line(log: Path) -> dict:
    with suppress(OSError, IndexError, ValueError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        return json.loads(file.read().splitlines()[-1])
    return {"step": 0, "frames": 0}


def wait_until(process: subprocess.Popen, log: Path, count: str, value: float) -> None:
    while last_line(log)[count] < value:
        if process.poll() is not None:
            raise SystemExit(process.stderr.read().decode())
        time.sleep(0.1)


def train_in_two_parts(command: list, work: Path, hours: float, threads: int) -> dict[str, Usage]:
    """Train, stop late in the epoch and resume. Return the whole, and the time to the next step."""
    log = work / "train/log.jsonl"
    with started(*command, threads=threads) as (process, start):
        wait_until(process, log, "frames", STOPPED_AT * hours * FRAMES_IN_AN_HOUR)
        process.terminate()
        first = waited_for(process, start, may_fail=True)
    next_step = last_line(log)["step"] + 1
    with started(*command, threads=threads) as (process, start):
        wait_until(process, log, "step", next_step)
        resuming = time.monotonic() - start
        second = waited_for(process, start)
    peak = max(first.megabytes, second.megabytes)
    whole = Usage(first.cpu + second.cpu, first.wall + second.wall, peak)
    return {"train": whole, "resuming": Usage(0, resuming, second.megabytes)}


def run_stages(recipe: Path, hours: float, threads: int) -> dict[str, Usage]:
    """Return what each stage used, with any small ones before it. Earlier figures are kept."""
    work, record = recipe.with_name("work"), recipe.with_name("usage.json")
    stored = json.loads(record.read_text()) if record.exists() else {}
    usages = {name: Usage(*values) for name, values in stored.items()}
    run = [*NNETBUILD, "run", recipe, f"--dir={work}", f"--threads={threads}", "--device=cpu"]
    for stage in (name for name in STAGES if name not in usages):
        command = [*run, f"--stop-stage={stage}"]
        if stage == "train":
            usages |= train_in_two_parts(command, work, hours, threads)
        else:
            usages[stage] = measure(*command, threads=threads)
        record.write_text(json.dumps(usages))
        print(f"{hours:g} hours, {stage}: {usages[stage]}", flush=True)
    return usages | {"rerun": measure(*run, threads=threads)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="It needs 5 GB for 100 hours")
    parser.add_argument("--hours", type=float, nargs=2, default=[10, 100])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    small, large = (
        run_stages(prepare(options.dir.absolute(), hours), hours, options.threads)
        for hours in options.hours
    )
    print("| Stage | CPU seconds | Wall seconds | Peak MB |\n|---|---|---|---|")
    for name in small:
        pairs = zip(small[name], large[name], strict=True)
        cells = (f"{a:.1f}; {b:.1f} ({b / a:.2f})" if a else "" for a, b in pairs)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

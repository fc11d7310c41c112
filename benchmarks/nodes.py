#!/usr/bin/env python3
"""Train AN4 from an S3 store on two nodes and on one, and count what each node downloads.

A node is a network namespace with a cache of its own. It has one link to the other node and one to
the store, whose counters give the bytes. All of it runs in a namespace that has no other link.
This needs root, `ip`, and the store of `.ci/install_store.sh`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from timing import NNETBUILD, ROOT, SHARED, measure

sys.path.append(str(ROOT))
from tests.support.store import StoreServer

RECIPE = ROOT / "conf/an4/tdnnf_chain.yaml"
STORE_ADDRESS = "10.0.0.1"
SHARDS = 5  # An odd number, so that the nodes must share one.


def ip(command: str, inside: list[str] | None = None) -> str:
    return subprocess.check_output([*(inside or []), "ip", *command.split()], text=True)


@contextmanager
def two_nodes():
    """Yield, for each node, the words that run a command on it."""
    with ExitStack() as stack:
        holders = []
        for _ in range(2):
            holder = subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo; exec sleep 1d"], stdout=subprocess.PIPE
            )
            stack.callback(holder.kill)
            holder.stdout.readline()
            holders.append(holder.pid)
        nodes = [["nsenter", "--net", f"--target={pid}"] for pid in holders]
        ip(f"link add team netns {holders[0]} type veth peer team netns {holders[1]}")
        for number, (pid, node) in enumerate(zip(holders, nodes, strict=True)):
            ip(f"link add node{number} up type veth peer store netns {pid}")
            ip(f"address add 10.1.{number}.1/24 dev node{number}")
            ip(f"address add 10.1.{number}.2/24 dev store", node)
            ip(f"address add 10.2.0.{number + 1}/24 dev team", node)
            for link in ("lo", "store", "team"):
                ip(f"link set {link} up", node)
            ip(f"route add {STORE_ADDRESS} via 10.1.{number}.1", node)
        yield nodes


def downloaded() -> list[int]:
    """Return the bytes that the store has sent to each node, with all headers."""
    links = (json.loads(ip(f"-s -j link show node{number}"))[0] for number in range(2))
    return [link["stats64"]["tx"]["bytes"] for link in links]


def run_on(nodes: list, work: Path, size: int, title: str, *options: str, cache: str = "1G"):
    """Run the recipe with empty caches, and print the downloads up to each epoch's end."""
    team = f"MASTER_ADDR=10.2.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=team WORLD_SIZE={len(nodes)}"
    before = downloaded()

    def report(part: str) -> None:
        now = downloaded()
        shares = (f"{(new - old) / size:.1%}" for new, old in zip(now, before, strict=True))
        print(f"| {title}, {part} | {' | '.join(shares)} |", flush=True)
        before[:] = now

    with tempfile.TemporaryDirectory() as caches:
        processes = []
        for rank, node in enumerate(nodes):
            own = f"RANK={rank} LOCAL_RANK=0 NNETBUILD_CACHE_SIZE={cache}"
            variables = *team.split(), *own.split(), f"NNETBUILD_CACHE={caches}/{rank}"
            command = *NNETBUILD, "run", RECIPE, f"--dir={work}", *options
            processes.append(subprocess.Popen([*node, "env", *variables, *command]))
        epoch = 0
        while processes[0].poll() is None:
            if any(work.glob(f"train/checkpoints/epoch{epoch:03d}-*")):
                report(f"epoch {epoch}" if epoch else "before the first step")
                epoch += 1
            time.sleep(0.05)
        if any(process.wait() for process in processes):
            sys.exit("a node failed")
    report("to the end")


def uploaded(data: Path, url: str) -> int:
    """Put a corpus in the store as a shard set, and return its size."""
    shards = data.with_name(f"{data.name}_shards")
    measure(*NNETBUILD, "shard", data, shards, f"--num-shards={SHARDS}")
    subprocess.run([*NNETBUILD, "upload", shards, url], check=True)
    return sum(file.stat().st_size for file in shards.rglob("*") if file.is_file())


def compare(folder: Path, nodes: list, url: str) -> None:
    work = folder / "two"
    measure(ROOT / "recipes/an4/local/prepare_data.sh", SHARED / "data/an4", work / "corpus")
    size = uploaded(work / "corpus/train", f"{url}/audio")
    print("| Downloaded, as a share of the set | Node 0 | Node 1 |\n|---|---|---|")
    run_on(nodes, work, size, "audio", f"--set=data.train={url}/audio", "--stop-stage=features")

    size = uploaded(work / "features", f"{url}/features")
    data = f"--set=data.train={url}/features", "--set=perturb.speeds=1"
    run_on(nodes, work, size, "GMM, alignment and tree", *data, "--stop-stage=tree")
    for name in ("one", "small"):
        shutil.copytree(work, folder / name)
    run_on(nodes, work, size, "training", *data)
    short = *data, "--set=train.epochs=2", "--stop-stage=train"
    run_on(nodes, folder / "small", size, "a small cache", *short, cache=f"{size // 4}")
    one_node = *NNETBUILD, "run", RECIPE, f"--dir={folder}/one", "--workers=2", *data
    subprocess.run(one_node, check=True, env=os.environ | {"NNETBUILD_CACHE": f"{folder}/cache"})
    for name in ("one", "two"):
        print(f"WER on {name}: {json.loads((folder / name / 'results.json').read_text())['wer']}")


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    ip("link set lo up")
    ip(f"address add {STORE_ADDRESS} dev lo")
    with tempfile.TemporaryDirectory() as name, two_nodes() as nodes:
        folder = Path(name)
        store = StoreServer(ROOT / ".store/bin/weed", folder, STORE_ADDRESS)
        try:
            store.use(pytest.MonkeyPatch())
            store.wait()
            compare(folder, nodes, store.url)
        finally:
            store.stop()


if __name__ == "__main__":
    main()

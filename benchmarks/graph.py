#!/usr/bin/env python3
"""Compare the cost and the size of HCLG with those of Kaldi's mkgraph.sh, for a lang directory.

There are two models: a chain model whose biphone tree is grown from random sentences, and one with
the ordinary topology whose triphone tree asks random questions. Kaldi's programs are run one at a
time, and its memory is that of the largest. Our first run after installing also compiles code.
"""

import argparse
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import ENVIRONMENT, NNETBUILD, Usage, measure

from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.clustering import counted_tree
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.tree import PDF_CLASS, Node, Split, Table, Tree
from nnetbuild.io.objects import writing_object

BIPHONE_LEAVES = 2000
TRIPHONE_DEPTH = 3  # The number of questions about the neighbours of each state of a phone.
NUM_SENTENCES = 3000
SENTENCE_LENGTH = 10

MKGRAPH = """\
fsttablecompose lang/L_disambig.fst lang/G.fst a
fstdeterminizestar --use-log=true a b
fstminimizeencoded b a
fstpushspecial a b
fstcomposecontext --context-size={width} --central-position={centre} \
  --read-disambig-syms=lang/phones/disambig.int --write-disambig-syms=marks labels b a
fstarcsort a b
make-h-transducer --disambig-syms-out=ids labels tree final.mdl H
fsttablecompose H b a
fstdeterminizestar --use-log=true a b
fstrmsymbols ids b a
fstrmepslocal a b
fstminimizeencoded b a
add-self-loops --self-loop-scale={scale} --reorder=true final.mdl a b
fstconvert --fst_type=const b kaldi.fst
"""


def biphone_model(lang: Lang) -> Hmms:
    """Return chain HMMs with the tree of a flat start."""
    # It brings in torch, which only this model needs.
    from nnetbuild.lfmmi.graphs import sample_phones

    spoken = lang.pronunciations()
    words = [word for word, number in lang.words.items() if number in spoken]
    sentences = np.random.default_rng(0).choice(words, (NUM_SENTENCES, SENTENCE_LENGTH))
    counts = sample_phones(lang, sentences.tolist(), order=2)
    tree = counted_tree(counts.pairs(), lang.phone_sets(), BIPHONE_LEAVES)
    return Hmms(tree, tree.transitions(Topology.chain(lang.topology.phones)))


def triphone_model(lang: Lang) -> Hmms:
    """Return HMMs whose first states ask mostly about the left, and the others the right."""
    random = np.random.default_rng(0)
    phone_sets = lang.phone_sets()

    def subtree(keys: list[int], pdfs: Iterator[int]) -> Node:
        if not keys:
            return next(pdfs)
        chosen = [phone for phones in phone_sets if random.random() < 0.5 for phone in phones]
        return Split(keys[0], frozenset(chosen), subtree(keys[1:], pdfs), subtree(keys[1:], pdfs))

    pdfs = itertools.count()
    roots = {}
    for phones in phone_sets:
        by_class = {}
        for pdf_class in range(len(lang.topology.emitting_states(phones[0]))):
            left_chance = max(0.9 - 0.4 * pdf_class, 0.1)
            keys = np.where(random.random(TRIPHONE_DEPTH) < left_chance, 0, 2)
            by_class[pdf_class] = subtree(keys.tolist(), pdfs)
        roots |= dict.fromkeys(phones, Table.of(PDF_CLASS, by_class))
    tree = Tree(width=3, centre=1, root=Table.of(1, roots))
    return Hmms(tree, tree.transitions(lang.topology))


MODELS = {"biphone": biphone_model, "triphone": triphone_model}


def write_model(name: str, folder: Path) -> None:
    """Write `tree` and `final.mdl` for `folder`/lang, and the steps of Kaldi's as `mkgraph`."""
    hmms = MODELS[name](Lang(folder / "lang"))
    hmms.tree.save(folder / "tree")
    with writing_object(folder / "final.mdl") as writer:
        hmms.transitions.write(writer)
    scale = 1 if hmms.transitions.topology.has_self_loop_classes else 0.1
    steps = MKGRAPH.format(width=hmms.tree.width, centre=hmms.tree.centre, scale=scale)
    (folder / "mkgraph").write_text(steps)


def print_row(name: str, usage: Usage, graph: Path) -> None:
    """Print a row of the table. OpenFst counts, so that this process stays small."""
    lines = subprocess.check_output(["fstinfo", graph], env=ENVIRONMENT, text=True).splitlines()
    facts = dict(line.rsplit(maxsplit=1) for line in lines)
    size = f"{int(facts['# of states']):,} | {int(facts['# of arcs']):,}"
    print(f"| {name} | {usage.cpu:.1f} | {usage.megabytes:.0f} | {size} |", flush=True)


def compare(name: str, folder: Path) -> None:
    """Print both sides' rows for one model."""
    # A program's peak memory counts from that of its parent, so a child makes the model.
    with ProcessPoolExecutor(1) as child:
        child.submit(write_model, name, folder).result()
    ours = measure(*NNETBUILD, "graph", "--model=final.mdl", "--lang=lang", "--dir=.", cwd=folder)
    print_row(f"{name}, ours", ours, folder / "HCLG.fst")
    print_row(f"{name}, Kaldi", measure("source mkgraph", cwd=folder), folder / "kaldi.fst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang", type=Path, help="A lang directory with G.fst")
    parser.add_argument("--model", choices=MODELS, help="Default: both")
    parser.add_argument("--keep", type=Path, help="Where to leave the models and the graphs")
    arguments = parser.parse_args()
    print("| Graph | CPU seconds | Peak MB | States | Arcs |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in [arguments.model] if arguments.model else MODELS:
            folder = Path(arguments.keep or temporary, name)
            folder.mkdir(parents=True)
            (folder / "lang").symlink_to(arguments.lang.resolve())
            compare(name, folder)


if __name__ == "__main__":
    main()

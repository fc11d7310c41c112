"""Small random lang directories and trees, to make decoding graphs from."""

import itertools

from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.tree import PDF_CLASS, Split, Table, Tree
from nnetbuild.lm.estimation import arpa_lines
from tests.support.commands import run_ok
from tests.support.language import lang_command


def random_lang(random, folder):
    """With three phones, many words sound alike or begin another."""
    words = [f"W{number}" for number in range(7)]
    entries = {
        f"{word} {' '.join(random.choice(['A', 'B', 'C'], random.integers(1, 4)))}\n"
        for word in [*words, *random.choice(words, 3)]
    }
    sentences = [random.choice(words, random.integers(1, 5)).tolist() for _ in range(12)]
    arpa = "".join(f"{line}\n" for line in arpa_lines(sentences, int(random.integers(1, 4))))
    command = lang_command(folder, "".join(sorted(entries)), arpa)
    run_ok(*command, f"--silence-probability={random.choice([0, 0.3, 0.5])}")
    return Lang(folder / "lang")


def random_hmms(random, lang, width, centre, is_chain):
    phones = lang.topology.phones
    topology = Topology.chain(phones) if is_chain else lang.topology
    pdfs = itertools.count()

    def node(depth):
        if not depth:
            return next(pdfs)
        values = frozenset(random.choice([0, *phones], len(phones) // 2).tolist())
        return Split(int(random.integers(width)), values, node(depth - 1), node(depth - 1))

    roots = {}
    for phone in phones:
        num_classes = 2 if is_chain else len(topology.emitting_states(phone))
        roots[phone] = Table(PDF_CLASS, tuple(node(depth=2) for _ in range(num_classes)))
    tree = Tree(width, centre, Table.of(centre, roots))
    untrained = tree.transitions(topology)
    return Hmms(tree, untrained.reestimated(random.integers(5, 50, untrained.num_ids + 1)))

#!/usr/bin/env python3
"""Time word lattices and rescoring against Kaldi's, and the readers of a large language model.

The lattices come from Kaldi's AN4 chain model, with a graph of Mini LibriSpeech's small trigram.
They are rescored with its large one. KenLM is timed too, if it is installed.
"""

import importlib.util
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from const_arpa import write_carpa
from timing import NNETBUILD, ROOT, SHARED, measure

from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import read_fst
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import read_symbols
from nnetbuild.lm.arpa import SENTENCE_END, SENTENCE_MARKS, ArpaReader, Ngram
from nnetbuild.lm.arpa_table import ArpaTable
from nnetbuild.lm.const_arpa import ConstArpa
from nnetbuild.lm.grammar_scorer import GrammarScorer
from nnetbuild.lm.scorer import sentence_cost
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.determinization import determinize
from nnetbuild.search.lattice import Lattice
from nnetbuild.search.rescoring import with_costs_of
from nnetbuild.search.settings import SearchSettings
from nnetbuild.search.word_lattice import WordLattice
from nnetbuild.text.lexicon import read_lexicon

AN4 = SHARED / "kaldi-an4"
LIBRISPEECH = SHARED / "mini-librispeech"
SMALL_LM = LIBRISPEECH / "lm_tgsmall.arpa.gz"
LARGE_LM = LIBRISPEECH / "lm_tglarge.arpa.gz"
NUM_COMMON_WORDS = 4000
LATTICE_BEAM = 8
SECONDS_PER_FRAME = 0.03
NUM_COMPARED = 20  # Of each lattice's best sentences.
NUM_QUERIED_BIGRAMS = 50_000
BIGRAMS_PER_SENTENCE = 8

SCORES = """
apply-cmvn --utt2spk=ark:data/utt2spk ark:data/cmvn.ark ark:data/feats.ark ark:- |
  nnet3-compute --frame-subsampling-factor=3 model/final.mdl ark:- ark:scores
"""
KALDI_DETERMINIZE = (
    f"lattice-determinize-pruned --beam={LATTICE_BEAM} ark:searched ark:determinized",
    f"lattice-determinize-phone-pruned --beam={LATTICE_BEAM} model/final.mdl ark:searched ark:-",
)
KALDI_RESCORE = """
lattice-lmrescore --lm-scale=-1 ark:words projected.fst ark:bare
lattice-lmrescore-const-arpa ark:bare G.carpa ark:rescored
"""


class Speech(NamedTuple):
    """The first utterances of AN4's test set, joined into pieces."""

    num_pieces: int
    utterances_per_piece: int
    scale: float = 1  # Of the network's scores. Below 1 it makes the lattices bushier.


ROWS = (Speech(32, 2), Speech(1, 64), Speech(8, 2, scale=0.6), Speech(1, 2, scale=0.3))


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """Return what a function gives, and the CPU seconds that it takes."""
    started = time.process_time()
    result = work()
    return result, time.process_time() - started


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def ngrams_of(path: Path, order: int) -> list[Ngram]:
    """Return the n-grams of one order, without reading the rest of the file."""
    reader = ArpaReader(path)
    for section in reader.sections():
        ngrams = list(iter(reader.next_ngram, None))
        if section.order == order:
            break
    return ngrams


def write_lexicon(path: Path) -> None:
    """Write AN4's words, and the commonest of LibriSpeech's whose phones the model has."""
    entries = {(word, phones) for word, phones, _ in read_lexicon(SHARED / "data/an4/etc/an4.dic")}
    known_phones = {phone for _, phones in entries for phone in phones}
    candidates = set()
    for word, phones, _ in read_lexicon(LIBRISPEECH / "librispeech-lexicon.txt"):
        unstressed = tuple(phone.rstrip("012") for phone in phones)
        if known_phones.issuperset(unstressed):
            candidates.add((word, unstressed))
    speakable = {word for word, _ in candidates}
    unigrams = sorted(ngrams_of(SMALL_LM, 1), key=lambda ngram: -ngram.log_probability)
    ranked = [ngram.words[0] for ngram in unigrams if ngram.words[0] in speakable]
    common = set(ranked[:NUM_COMMON_WORDS])
    entries |= {(word, phones) for word, phones in candidates if word in common}
    write_lines(path, (" ".join([word, *phones]) for word, phones in sorted(entries)))


def write_graph_and_scores(folder: Path) -> None:
    (folder / "model").symlink_to(AN4 / "chain")
    (folder / "data").symlink_to(AN4 / "test_hires")
    write_lexicon(folder / "lexicon")
    run = partial(measure, cwd=folder)
    run(*NNETBUILD, "lang", "--lexicon=lexicon", f"--lm={SMALL_LM}", "--dir=lang")
    run(*NNETBUILD, "graph", "--model=model/final.mdl", "--lang=lang", "--dir=graph")
    run("fstproject --project_type=output lang/G.fst projected.fst")
    run(SCORES)


def write_lattices(path: Path, lattices: list[Lattice]) -> None:
    """Write a table whose keys are the lattices' indexes."""
    with path.open("wb") as file:
        for index, lattice in enumerate(lattices):
            file.write(f"{index} ".encode() + lattice.to_bytes())


def cost_differences(table: Path, lattices: list[WordLattice]) -> list[float]:
    """Compare the costs of the best sentences of Kaldi's lattices with ours, which may lack one."""
    measure(
        f"lattice-to-nbest --n={NUM_COMPARED} ark:{table.name} ark:- |"
        "nbest-to-linear ark:- ark:/dev/null ark,t:sentences ark,t:graph_costs ark,t:sound_costs",
        cwd=table.parent,
    )
    columns = [
        (table.parent / name).read_text().splitlines()
        for name in ("sentences", "graph_costs", "sound_costs")
    ]
    differences = []
    for sentence, *cost_lines in zip(*columns, strict=True):
        key, *words = sentence.split()
        kaldi_cost = sum(float(line.split()[1]) for line in cost_lines)
        try:
            path = lattices[int(key.partition("-")[0])].path_of(tuple(map(int, words)))
        except ValueError:
            differences.append(math.inf)
            continue
        cost = path["graph"].sum(dtype=float) + path["acoustic"].sum(dtype=float)
        differences.append(abs(cost - kaldi_cost))
    return differences


class LatticeBenchmark:
    """The graph, the scores and the two language models in a folder, ready to be timed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scores = [scores for _, scores in read_table(f"ark:{folder}/scores")]
        self._decoder = Decoder(
            read_fst(folder / "graph/HCLG.fst"),
            TransitionModel.load(folder / "model/final.mdl"),
            SearchSettings(acoustic_scale=1, lattice_beam=LATTICE_BEAM),
        )
        self._old_lm = GrammarScorer(folder / "lang/G.fst")
        self._new_lm = ConstArpa(folder / "G.carpa")
        # Compiling is not to be timed.
        self._rescore(determinize(self._search(self._scores[0]), 1, LATTICE_BEAM).lattice)

    def print_row(self, speech: Speech) -> None:
        """Time each step on some speech, and give Kaldi the same lattices for that step."""
        pieces = self._pieces(speech)
        searched, search_seconds = timed(lambda: [self._search(piece) for piece in pieces])
        determinized, determinizing_seconds = timed(
            lambda: [determinize(lattice, 1, LATTICE_BEAM) for lattice in searched]
        )
        words = [result.lattice for result in determinized]
        rescored, rescoring_seconds = timed(lambda: [self._rescore(lattice) for lattice in words])

        write_lattices(self._folder / "searched", searched)
        write_lattices(self._folder / "words", words)
        kaldi_determinizing = [measure(line, cwd=self._folder).cpu for line in KALDI_DETERMINIZE]
        kaldi_rescoring = measure(KALDI_RESCORE, cwd=self._folder).cpu
        differences = cost_differences(self._folder / "determinized", words)
        differences += cost_differences(self._folder / "rescored", rescored)

        seconds = SECONDS_PER_FRAME * sum(map(len, pieces))
        steps = (searched, words, rescored)
        num_arcs = [sum(len(lattice.arcs) for lattice in lattices) for lattices in steps]
        print_row(
            f"{seconds:.0f} s in {len(pieces)}, {speech.scale}",
            ", ".join(f"{count / 1000:.0f}" for count in num_arcs),
            f"{search_seconds:.1f}",
            f"{determinizing_seconds:.1f}",
            ", ".join(f"{cpu:.1f}" for cpu in kaldi_determinizing),
            f"{rescoring_seconds:.1f}",
            f"{kaldi_rescoring:.1f}",
            f"{min(result.beam for result in determinized):.1f}",
            f"{max(differences):.4f}",
        )

    def _pieces(self, speech: Speech) -> list[np.ndarray]:
        size = speech.utterances_per_piece
        return [
            speech.scale * np.concatenate(self._scores[first : first + size])
            for first in range(0, speech.num_pieces * size, size)
        ]

    def _search(self, scores: np.ndarray) -> Lattice:
        return self._decoder.decode(scores, lattice=True).lattice

    def _rescore(self, lattice: WordLattice) -> WordLattice:
        without_lm = with_costs_of(self._old_lm, lattice, scale=-1)
        return with_costs_of(self._new_lm, without_lm, scale=1)


def compare_lattices(folder: Path) -> None:
    benchmark = LatticeBenchmark(folder)
    print_heading(
        "Speech in pieces, scale",
        "Thousands of arcs: search's, words, rescored",
        "Search",
        "Determinizing",
        "Kaldi's: `-pruned`, `-phone-pruned`",
        "Rescoring",
        "Kaldi's",
        "Narrowest beam",
        "Largest difference",
    )
    for speech in ROWS:
        benchmark.print_row(speech)


def made_up_sentences() -> list[list[str]]:
    """Return sentences of random bigrams, so that some queries back off and some do not."""
    bigrams = [ngram.words for ngram in ngrams_of(SMALL_LM, 2)]
    bigrams = [words for words in bigrams if set(words).isdisjoint(SENTENCE_MARKS)]
    chosen = np.random.default_rng(0).integers(len(bigrams), size=NUM_QUERIED_BIGRAMS)
    return [
        [word for index in indexes for word in bigrams[index]]
        for indexes in chosen.reshape(-1, BIGRAMS_PER_SENTENCE)
    ]


def megabytes(field: str) -> float:
    """Return a figure of this process's memory, such as VmRSS."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def kenlm_cost(model: Any, words: list[str]) -> float:
    """Do as `sentence_cost` does, with one call of KenLM for each word."""
    import kenlm

    state = kenlm.State()
    model.BeginSentenceWrite(state)
    log10_probability = 0.0
    for word in [*words, SENTENCE_END]:
        next_state = kenlm.State()
        log10_probability += model.BaseScore(state, word, next_state)
        state = next_state
    return -log10_probability * math.log(10)


def time_reader(name: str, folder: Path, sentences: list[list[Any]]) -> None:
    """Print a reader's row. It needs a fresh process, whose peak of memory is the reader's."""
    if name == "KenLM, ARPA":
        import kenlm

        load = partial(kenlm.Model, str(LARGE_LM))
        cost_of = kenlm_cost
    else:
        ids = read_symbols(folder / "words.txt")
        sentences = [[ids[word] for word in words] for words in sentences]
        cost_of = sentence_cost
        if name == "Ours, ARPA":
            ArpaTable(ROOT / "nnetbuild/demo/corpus/lm.arpa", {}, None)  # Loads the compiled code.
            load = partial(ArpaTable, LARGE_LM, ids, None)
        else:
            load = partial(ConstArpa, folder / "G.carpa")

    megabytes_before = megabytes("VmRSS")
    model, loading_seconds = timed(load)
    total_cost, query_seconds = timed(lambda: sum(cost_of(model, words) for words in sentences))
    num_queries = sum(len(words) + 1 for words in sentences)
    print_row(
        name,
        f"{loading_seconds:.3f}",
        f"{megabytes('VmRSS') - megabytes_before:.0f}",
        f"{megabytes('VmHWM') - megabytes_before:.0f}",
        f"{1e6 * query_seconds / num_queries:.1f}",
        f"{total_cost / num_queries:.4f}",
    )


def compare_readers(folder: Path) -> None:
    names = ["Ours, ARPA", "Ours, `G.carpa`"]
    if importlib.util.find_spec("kenlm"):
        names.append("KenLM, ARPA")
    sentences = made_up_sentences()
    print_heading("Reader", "Loading, s", "Memory, MB", "Peak, MB", "A query, µs", "Mean cost")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(time_reader, name, folder, sentences).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_graph_and_scores(folder)
        write_carpa(LARGE_LM, folder / "lang/words.txt", folder)
        compare_lattices(folder)
        compare_readers(folder)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time beam search against Kaldi's, with its AN4 chain model.

Both decoders get the same graph and scores, and make lattices. Given CMUdict, this is repeated
with 20,000 of its words and a trigram of made-up sentences mixed with AN4's.
"""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import NNETBUILD, SHARED, Comparison, measure

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import read_fst
from nnetbuild.io.tables import read_table
from nnetbuild.io.text import read_symbols
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings, SearchSettings
from nnetbuild.text.lexicon import read_lexicon

AN4 = SHARED / "kaldi-an4"
WORDS = 20_000
SENTENCES = 30_000


def compare_search(graph: Path, folder: Path, rounds: int) -> None:
    truth = read_transcripts(AN4 / "test_hires/text")
    model = AN4 / "chain/final.mdl"
    names = {number: word for word, number in read_symbols(graph / "words.txt").items()}

    def scored(hypotheses: dict[str, list[int]]) -> object:
        words = {key: [names[int(n)] for n in numbers] for key, numbers in hypotheses.items()}
        return score(truth, words, ScoreSettings(same_words=("O=OH",)))

    def theirs() -> float:
        kaldi = "latgen-faster-mapped", "--acoustic-scale=1", "--beam=15", "--max-active=7000"
        kaldi += "--lattice-beam=8", "--determinize-lattice=false", model, graph / "HCLG.fst"
        start, whole = (
            measure(*kaldi, f"ark:{table}", "ark:/dev/null", "ark,t:words", cwd=folder).cpu
            for table in ("first", "scores")
        )
        return whole - start

    def ours(*, lattice: bool) -> float:
        started = time.process_time()
        hypotheses.update(
            (key, decoder.decode(rows, lattice=lattice).words) for key, rows in scores.items()
        )
        return time.process_time() - started

    scores = dict(read_table(f"ark:{folder}/scores"))
    settings = SearchSettings(acoustic_scale=1)
    decoder = Decoder(read_fst(graph / "HCLG.fst"), TransitionModel.load(model), settings)
    hypotheses = {}
    decoder.decode(next(iter(scores.values())), lattice=True)
    for lattice, label in ((True, "With lattices"), (False, "Ours without")):
        print(f"| {label} | {Comparison.of(partial(ours, lattice=lattice), theirs, rounds)} |")
    print(
        f"ours: {scored(hypotheses)}\nKaldi: {scored(read_transcripts(folder / 'words'))}",
        flush=True,
    )


def write_large_lang(cmudict: Path, folder: Path) -> None:
    """Write a lang directory with those words of CMUdict whose phones the model has."""
    small = read_lexicon(SHARED / "data/an4/etc/an4.dic")
    random = np.random.default_rng(0)
    entries = {(word, phones) for word, phones, _ in small}
    known = {phone for _, phones in entries for phone in phones}
    others = [
        (word.upper(), plain)
        for word, phones, _ in read_lexicon(cmudict)
        if known.issuperset(plain := tuple(re.sub("[0-9]", "", phone) for phone in phones))
    ]
    entries |= {others[index] for index in random.permutation(len(others))[: WORDS + 1000]}
    (folder / "lexicon").write_text("".join(f"{w} {' '.join(p)}\n" for w, p in sorted(entries)))
    words = random.permutation(sorted({word for word, _ in entries}))
    zipf = 1 / np.arange(1, len(words) + 1)
    made_up = random.choice(words, (SENTENCES, 7), p=zipf / zipf.sum()).tolist()
    real = list(read_transcripts(AN4 / "train/text").values()) * 5
    sentences = [*made_up, *([word] for word in words), *real]
    (folder / "text").write_text("".join(f"{n} {' '.join(s)}\n" for n, s in enumerate(sentences)))
    measure(*NNETBUILD, "lm", "text", "lm.arpa", cwd=folder)
    measure(*NNETBUILD, "lang", "--lexicon=lexicon", "--lm=lm.arpa", "--dir=lang", cwd=folder)
    print(f"{len(words)} words, and", *(folder / "lm.arpa").read_text().splitlines()[1:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cmudict", type=Path, nargs="?")
    cmudict = parser.parse_args().cmudict
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").symlink_to(AN4 / "chain")
        (folder / "data").symlink_to(AN4 / "test_hires")
        measure(
            "apply-cmvn --utt2spk=ark:data/utt2spk ark:data/cmvn.ark ark:data/feats.ark ark:- |"
            "nnet3-compute --frame-subsampling-factor=3 model/final.mdl ark:- ark:scores\n"
            "subset-feats --n=1 ark:scores ark:first",
            cwd=folder,
        )
        print("AN4")
        compare_search(AN4 / "chain/graph", folder, rounds=9)
        if cmudict:
            write_large_lang(cmudict, folder)
            paths = "--model=model/final.mdl", "--lang=lang", "--dir=graph"
            measure(*NNETBUILD, "graph", *paths, cwd=folder)
            compare_search(folder / "graph", folder, rounds=2)


if __name__ == "__main__":
    main()

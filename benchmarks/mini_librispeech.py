#!/usr/bin/env python3
"""Check a finished Mini LibriSpeech run: its confidences, and its rescoring against Kaldi's.

It reads the lattices and the CTM files that the recipe wrote, and decodes nothing.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
from const_arpa import write_carpa
from timing import measure

from nnetbuild.data.corpus import read_corpus, read_transcripts
from nnetbuild.io.text import read_symbols
from nnetbuild.search.scoring import Transcripts, align_words, score
from nnetbuild.search.settings import ScoreSettings

BIN_EDGES = (0, 0.3, 0.5, 0.7, 0.9, 1.001)
KALDI_RESCORE = """
fstproject --project_type=output work/lang/G.fst projected.fst
zcat work/decode/lat.1.gz | lattice-lmrescore --lm-scale=-1 ark:- projected.fst ark:- |
  lattice-lmrescore-const-arpa ark:- G.carpa ark:- |
  lattice-best-path --acoustic-scale={acoustic_scale} ark:- ark,t:best
"""


def print_confidences(ctm: Path, references: Transcripts) -> None:
    """Print how often words of each confidence are right, and the normalized cross-entropy."""
    words, confidences_by_id = defaultdict(list), defaultdict(list)
    for key, *_, word, confidence in map(str.split, ctm.read_text().splitlines()):
        words[key].append(word)
        confidences_by_id[key].append(float(confidence))
    aligned = align_words(references, words, ScoreSettings())
    is_right = np.array([said == heard for key in words for said, heard in aligned[key] if heard])
    confidences = np.concatenate([confidences_by_id[key] for key in words])

    print("| Confidence | Words | Mean | Right |\n|---|---|---|---|")
    for low, high in pairwise(BIN_EDGES):
        inside = (low <= confidences) & (confidences < high)
        figures = f"{confidences[inside].mean():.3f} | {is_right[inside].mean():.3f}"
        print(f"| {low:.1f} to {high:.1f} | {inside.sum()} | {figures} |")

    def cross_entropy(probabilities: np.ndarray | float) -> float:
        return -np.log(np.where(is_right, probabilities, 1 - probabilities)).mean()

    gain = 1 - cross_entropy(confidences) / cross_entropy(is_right.mean())
    print(f"Normalized cross-entropy: {gain:.3f}")


def rescored_by_kaldi(work: Path) -> Transcripts:
    """Return the best sentences after Kaldi has rescored the first pass's lattices."""
    results = json.loads((work / "decode/results.json").read_text())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "work").symlink_to(work)
        write_carpa(work / "corpus/lm_tglarge.arpa.gz", work / "lang/words.txt", folder)
        measure(KALDI_RESCORE.format(**results), cwd=folder)
        words = {str(number): word for word, number in read_symbols(folder / "words.txt").items()}
        best = read_transcripts(folder / "best")
    return {key: [words[number] for number in numbers] for key, numbers in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the recipe's --dir")
    work = parser.parse_args().work.resolve()
    test = read_corpus(work / "corpus/LibriSpeech/dev-clean-2")
    references = {utterance.id: utterance.transcript for utterance in test.utterances}
    for name in ("decode", "decode_rescored"):
        print(name, score(references, read_transcripts(work / name / "text"), ScoreSettings()))
        print_confidences(work / name / "ctm", references)
    print("Rescored by Kaldi", score(references, rescored_by_kaldi(work), ScoreSettings()))


if __name__ == "__main__":
    main()

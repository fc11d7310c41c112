#!/usr/bin/env python3
"""A look-ahead graph of a published model's size: opening it and streaming, here and in Vosk.

    benchmarks/large_lookahead.py DIR DATA [--every N] [--minutes M]

DIR keeps the model between runs. It is Kaldi's chain model of AN4, whose lexicon gets made-up words
and whose trigram is of made-up text. Kaldi's programs make HCLr.fst, and an unreachable copy of its
states brings it to a published one's size. DATA is AN4's test set.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import soundfile
from timing import ENVIRONMENT, ROOT, SHARED

AN4 = SHARED / "kaldi-an4"
NUM_WORDS = 330_000
NUM_TOKENS = 1_500_000
SENTENCE_WORDS = 12
DISCOUNT = 0.7
NUM_PHRASES = 1000
PIECES_PER_SECOND = 5


def kaldi(*command: object, cwd: Path | None = None) -> str:
    """Run one of Kaldi's programs, and return what it prints."""
    words = list(map(str, command))
    run = subprocess.run(
        words, env=ENVIRONMENT, cwd=cwd, capture_output=True, text=True, check=True
    )
    return run.stdout


def write_lexicon(lang: Path) -> list[str]:
    """Write L_disambig.fst, and return its words in the order of their ids. AN4's come first."""
    from nnetbuild.graph.lexicon import (
        disambiguated,
        disambiguation_symbols,
        lexicon_fst,
        with_positions,
    )
    from nnetbuild.io.atomic import write_lines
    from nnetbuild.io.fst import write_fst
    from nnetbuild.io.text import read_symbols
    from nnetbuild.text.lexicon import Pronunciation

    rows = map(str.split, (AN4 / "lang/phones/align_lexicon.txt").read_text().splitlines())
    entries = [Pronunciation(word, tuple(way)) for word, _, *way in rows if word[0].isalpha()]
    sounds = [phone[:-2] for entry in entries for phone in entry.phones]
    random = np.random.default_rng(0)
    for number, length in enumerate(random.integers(4, 13, NUM_WORDS)):
        way = tuple(sounds[index] for index in random.integers(len(sounds), size=length))
        entries.append(with_positions(Pronunciation(f"слово{number}", way)))
    entries = disambiguated(entries, "SIL")
    words = list(dict.fromkeys(entry.word for entry in entries))
    phones = read_symbols(AN4 / "lang/phones.txt")
    marks = {mark: n for n, mark in enumerate(disambiguation_symbols(entries), phones["#0"])}
    ids = {word: number for number, word in enumerate([*words, "#0"], 1)}
    silence = {"silence_phone": "SIL", "silence_probability": 0.5}
    write_fst(
        lang / "L_disambig.fst",
        lexicon_fst(entries, phones | marks, ids, **silence, passes_backoff=True),
    )
    write_lines(lang / "phones/disambig.int", map(str, marks.values()))
    return words


def write_trigram(path: Path, words: list[str], labels: np.ndarray) -> None:
    """Write Gr.fst from text with Zipf's frequencies, whose first words are the commonest."""
    from nnetbuild.io.ngram_fst import write_ngram_fst
    from nnetbuild.lm.ngram_building import NO_WORD, HistoryTree

    random = np.random.default_rng(0)
    frequencies = 1 / (10 + np.arange(len(words)))
    text = random.choice(labels, NUM_TOKENS, p=frequencies / frequencies.sum())
    text[::SENTENCE_WORDS] = 0
    histories = np.column_stack([text[1:-1], np.where(text[1:-1], text[:-2], NO_WORD)])
    tree = HistoryTree.of(histories)
    longest = tree.state_of_row
    shorter = tree.parents[longest].astype(np.int64)
    keys = np.concatenate([longest << 32 | text[2:], shorter << 32 | text[2:], text, labels])
    keys, counts = np.unique(keys, return_counts=True)
    states = keys >> 32
    totals = np.bincount(states, counts)
    backoffs = DISCOUNT * np.bincount(states) / totals
    costs = -np.log((counts - DISCOUNT * (states > 0)) / totals[states])
    model = tree.model(-np.log(backoffs), states, keys.astype(np.int32), costs)
    write_ngram_fst(path, model, {0: "<eps>", **dict(zip(labels.tolist(), words, strict=True))})


def double_in_size(path: Path) -> None:
    """Give HCLr.fst a second copy of its states, which both sides must load."""
    from nnetbuild.io.fst import Fst
    from nnetbuild.io.lookahead_fst import LookaheadFst, read_lookahead_fst, write_lookahead_fst

    def twice(bounds: np.ndarray) -> np.ndarray:
        return np.append(bounds[:-1], bounds + bounds[-1])

    fst, first_interval, intervals, final_label = read_lookahead_fst(path)
    doubled = Fst(
        fst.start, twice(fst.first_arc), np.tile(fst.arcs, 2), np.tile(fst.final_costs, 2)
    )
    doubled.arcs["target"][len(fst.arcs) :] += fst.num_states
    sets = twice(first_interval), np.tile(intervals, 2)
    write_lookahead_fst(path, LookaheadFst(doubled, *sets, final_label))


def make_model(folder: Path) -> None:
    """Make `model` in the folder, and a list of phrases."""
    sys.path.insert(0, str(ROOT))
    from tests.support.lookahead import make_hcl
    from tests.support.published import Published

    small = Published(kaldi, AN4, folder / "small", AN4 / "test_hires").v2_lookahead
    words = write_lexicon(folder / "lang")
    make_hcl(
        kaldi, folder / "lang", AN4 / "chain/tree", small / "am/final.mdl", small / "graph", folder
    )
    double_in_size(small / "graph/HCLr.fst")
    pairs = dict(np.loadtxt(folder / "pairs", int).tolist())
    write_trigram(
        small / "graph/Gr.fst", words, np.array([pairs[n + 1] for n in range(len(words))])
    )
    phrases = np.random.default_rng(0).choice(words, (NUM_PHRASES, 3))
    (folder / "phrases.txt").write_text("".join(" ".join(row) + "\n" for row in phrases))
    shutil.move(small, folder / "model")


def peak_megabytes() -> float:
    """Return the most memory that this process has had, mapped files included."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def streamer(side: str, model: Path) -> Callable[[Iterable[bytes]], list[str]]:
    """Open a model, and return a function from pieces of 16 kHz samples to their words."""
    if side == "vosk":
        import vosk

        vosk.SetLogLevel(-1)
        loaded = vosk.Model(str(model))

        def by_vosk(pieces: Iterable[bytes]) -> list[str]:
            stream = vosk.KaldiRecognizer(loaded, 16000)
            results = [stream.Result() for piece in pieces if stream.AcceptWaveform(piece)]
            texts = (json.loads(result)["text"] for result in [*results, stream.FinalResult()])
            return " ".join(texts).split()

        return by_vosk

    import nnetbuild

    transcriber = nnetbuild.Transcriber(model)

    def by_us(pieces: Iterable[bytes]) -> list[str]:
        stream = transcriber.stream(16000)
        words = [word for piece in pieces for word in stream.accept(piece)]
        return [word.word for word in words + stream.finish()]

    return by_us


def measure_side(side: str, model: Path, minutes: float, recordings: list[str]) -> None:
    """Print one side's figures as JSON."""
    recognise = streamer(side, model)
    figures = {
        "CPU seconds to open, with imports": time.process_time(),
        "MB once open": peak_megabytes(),
    }
    size = 16000 // PIECES_PER_SECOND
    audio = [soundfile.read(path, dtype="int16")[0] for path in recordings]
    utterances = [[one[n : n + size].tobytes() for n in range(0, len(one), size)] for one in audio]
    recognise(utterances[0])
    started = time.process_time()
    words = list(map(recognise, utterances))
    seconds = sum(map(len, audio)) / 16000
    figures["CPU seconds a minute of speech"] = 60 * (time.process_time() - started) / seconds
    figures["MB at the peak"] = peak_megabytes()
    if minutes:
        pieces = itertools.cycle(itertools.chain(*utterances))
        recognise(itertools.islice(pieces, int(60 * minutes * PIECES_PER_SECOND)))
        figures[f"MB at the peak, after one stream of {minutes:g} more minutes"] = peak_megabytes()
    print(json.dumps([figures, words]))


def grammar_seconds(folder: Path) -> float:
    """Return how long it takes to read the graph and make that of the phrases."""
    from nnetbuild.model_dir.directory import ModelDirectory
    from nnetbuild.model_dir.graph import GraphDirectory
    from nnetbuild.model_dir.phrase_graph import PhraseList

    model = ModelDirectory.find(folder / "model")
    graph, transitions = GraphDirectory(model.files.graph), model.read_transitions()
    graph.search_graph(transitions)
    started = time.process_time()
    PhraseList.read(folder / "phrases.txt").graph(model, graph, transitions)
    return time.process_time() - started


def main() -> None:
    """Make the model if it is not there, and print the table."""
    if sys.argv[1:2] == ["--side"]:  # Each side runs in a process of its own.
        side, model, minutes, *recordings = sys.argv[2:]
        measure_side(side, Path(model), float(minutes), recordings)
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=0)
    arguments = parser.parse_args()
    model = arguments.folder.absolute() / "model"
    if not model.exists():
        make_model(model.parent)

    from nnetbuild.data.corpus import read_corpus
    from nnetbuild.search.scoring import score
    from nnetbuild.search.settings import ScoreSettings

    recordings = [one.audio.source for one in read_corpus(arguments.data).utterances]
    rest = model, arguments.minutes, *recordings[:: arguments.every]
    (ours, our_words), (theirs, their_words) = (
        json.loads(kaldi(sys.executable, __file__, "--side", side, *rest))
        for side in ("ours", "vosk")
    )
    print("| | nnetbuild | Vosk |\n|---|---|---|")
    for name, value in ours.items():
        print(f"| {name} | {value:.1f} | {theirs[name]:.1f} |")
    texts = ({str(n): one for n, one in enumerate(words)} for words in (their_words, our_words))
    print("\nAgainst Vosk's words:", score(*texts, ScoreSettings(same_words=("O=OH",))))
    print(
        *(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB." for path in model.glob("graph/*.fst"))
    )
    print(f"A graph of {NUM_PHRASES} phrases, with reading: {grammar_seconds(model.parent):.2f} s")


if __name__ == "__main__":
    main()

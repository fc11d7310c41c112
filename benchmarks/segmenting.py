#!/usr/bin/env python3
"""What `segment` keeps of a part of LibriSpeech that is joined by chapter, with a spoiled text.

Of the sentences, 5% are removed from the text and 5% replaced by others from anywhere in the part.
The true times of the words come from `align`, on the original utterances.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from timing import NNETBUILD, measure

from nnetbuild.data.corpus import Utterance, read_corpus

RATE = 16000
SPOILED_SHARE = 0.05  # Of each kind.
NEAR_SECONDS = 0.3
SHORTEST_PAUSE = 0.05


class Sentence(NamedTuple):
    """An utterance's place in its chapter, and whether the chapter's text has its words."""

    id: str
    start: float
    end: float
    is_right: bool


def join_chapters(
    utterances: list[Utterance], folder: Path, seed: int, as_one: bool
) -> dict[str, list[Sentence]]:
    """Write a data directory with a recording for each chapter, and return what each holds."""
    chance = random.Random(seed)
    count = round(SPOILED_SHARE * len(utterances))
    chosen = chance.sample(utterances, 2 * count)
    spoiled = {item.id: () for item in chosen[:count]}
    for item in chosen[count:]:
        spoiled[item.id] = chance.choice([u for u in utterances if u.words != item.words]).words
    by_chapter = defaultdict(list)
    for item in utterances:
        by_chapter["all" if as_one else item.id.rpartition("-")[0]].append(item)

    folder.mkdir()
    chapters = {}
    with (folder / "wav.scp").open("w") as script, (folder / "text").open("w") as text:
        for name, items in by_chapter.items():
            lengths = []
            with soundfile.SoundFile(folder / f"{name}.wav", "w", RATE, 1) as file:
                for item in items:
                    samples, _ = soundfile.read(item.audio.source, dtype="int16")
                    file.write(samples)
                    lengths.append(len(samples) / RATE)
            print(name, folder / f"{name}.wav", file=script)
            print(name, *(w for item in items for w in spoiled.get(item.id, item.words)), file=text)
            spans = zip(items, pairwise(accumulate(lengths, initial=0)), strict=True)
            chapters[name] = [Sentence(u.id, *span, u.id not in spoiled) for u, span in spans]
    return chapters


def true_words(ctm: Path, chapters: dict[str, list[Sentence]]) -> dict[str, list[tuple]]:
    """Return each chapter's words: the start, the end, the word, and whether the text has it."""
    homes = {each.id: (name, each) for name, sentences in chapters.items() for each in sentences}
    words = defaultdict(list)
    for key, _, start, duration, word in map(str.split, ctm.read_text().splitlines()):
        name, sentence = homes[key]
        time = sentence.start + float(start)
        words[name].append((time, time + float(duration), word, sentence.is_right))
    return {name: sorted(each) for name, each in words.items()}


def share_within(spans: list[tuple], pieces: dict[str, list[Utterance]]) -> float:
    """Return the share of the time of some (chapter, start, end) that the pieces cover."""
    times = {
        name: np.array([(p.audio.start, p.audio.end) for p in pieces[name]]) for name in pieces
    }
    covered = sum(
        np.diff(times[name].clip(start, end)).sum() for name, start, end in spans if name in times
    )
    return covered / sum(end - start for _, start, end in spans)


def report(result: Path, chapters: dict[str, list[Sentence]], ctm: Path) -> None:
    """Print the shares that are kept, and how good the cuts and the pieces' texts are."""
    words = true_words(ctm, chapters)
    pieces = defaultdict(list)
    for piece in read_corpus(result).utterances:
        pieces[piece.audio.source.stem].append(piece)
    for label, is_right in (("Correctly transcribed speech", True), ("The rest", False)):
        said = [(n, *w[:2]) for n in words for w in words[n] if w[3] == is_right]
        whole = [
            (n, s.start, s.end) for n in chapters for s in chapters[n] if s.is_right == is_right
        ]
        shares = share_within(said, pieces), share_within(whole, pieces)
        print(f"{label}: {shares[0]:.1%} is kept, or {shares[1]:.1%} with its pauses")

    near, exact = [], []
    for name, said in words.items():
        gaps = [(a[1], b[0]) for a, b in pairwise(said) if b[0] - a[1] >= SHORTEST_PAUSE]
        starts, ends = np.array([(0, said[0][0]), *gaps, (said[-1][1], np.inf)]).T
        for piece in pieces[name]:
            span = piece.audio.start, piece.audio.end
            near += [np.maximum(starts - cut, cut - ends).min() <= NEAR_SECONDS for cut in span]
            inside = (w[2] for w in said if span[0] <= (w[0] + w[1]) / 2 < span[1])
            exact.append(tuple(inside) == piece.words)
    print(f"Cuts within {NEAR_SECONDS} s of a pause: {np.mean(near):.1%} of {len(near)}")
    print(f"Utterances with exactly the words that are said: {np.mean(exact):.1%} of {len(exact)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="The work directory of recipes/mini_librispeech")
    parser.add_argument("part", type=Path, help="Such as LibriSpeech/dev-clean-2")
    parser.add_argument("--lang", type=Path, help="For the true times. Default: WORK/lang")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as-one", action="store_true", help="Join all chapters")
    arguments = parser.parse_args()
    utterances = list(read_corpus(arguments.part).utterances)
    with tempfile.TemporaryDirectory() as name:
        joined, result, truth = (Path(name) / part for part in ("joined", "result", "truth"))
        chapters = join_chapters(utterances, joined, arguments.seed, arguments.as_one)
        runtime = "--device=cpu", "--threads=1"
        usage = measure(
            *NNETBUILD, "segment", arguments.work, "--data", joined, "--dir", result, *runtime
        )
        minutes = sum(sentences[-1].end for sentences in chapters.values()) / 60
        print(
            f"{minutes:.0f} minutes took {usage.cpu:.0f} CPU seconds and {usage.megabytes:.0f} MB"
        )
        model = "--model", arguments.work, "--lang", arguments.lang or arguments.work / "lang"
        measure(
            *NNETBUILD, "align", *model, "--data", arguments.part, "--dir", truth, "--ctm", *runtime
        )
        report(result, chapters, truth / "words.ctm")


if __name__ == "__main__":
    main()

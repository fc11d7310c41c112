#!/usr/bin/env python3
"""Train on five speakers of a corpus and test on others: recipes/custom, and Kaldi's monophones.

Both get the same audio, lexicon and language model. Other flags go to recipes/custom.
"""

import argparse
import json
import zlib
from collections import defaultdict
from pathlib import Path

import soundfile
import soxr
from timing import NNETBUILD, ROOT, measure

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Utterance, read_corpus, read_transcripts
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings

TRAINING_SPEAKERS = 5
SCORING = ScoreSettings(same_words=("O=OH",))
KALDI_MONOPHONES = """
export LC_ALL=C PATH=$PWD/utils:$PATH
for part in train test; do
  utils/fix_data_dir.sh $part
  steps/make_mfcc.sh --nj 1 --mfcc-config mfcc.conf $part
  steps/compute_cmvn_stats.sh $part
done
steps/train_mono.sh --nj 1 train lang mono
utils/mkgraph.sh lang mono mono/graph
steps/decode.sh --nj 1 --skip-scoring true mono/graph test mono/decode
for weight in {weights}; do
  zcat mono/decode/lat.1.gz | lattice-best-path --lm-scale=$weight ark:- ark,t:- |
    utils/int2sym.pl -f 2- lang/words.txt > words.$weight
done
"""
LM_WEIGHTS = range(7, 22, 2)


def write_part(
    folder: Path, speakers: list[list[Utterance]], minutes: float, rate: int, gain: float
) -> None:
    """Write a data directory with up to so many minutes of each speaker."""
    folder.mkdir(parents=True)
    tables = defaultdict(list)
    for utterances in speakers:
        seconds = 0
        for utterance in utterances:
            if seconds > 60 * minutes:
                break
            samples, old_rate = AudioReader().read(utterance.audio)
            seconds += len(samples) / old_rate
            path = folder / f"{utterance.id}.wav"
            soundfile.write(path, soxr.resample(samples, old_rate, rate) * gain / 32768, rate)
            tables["wav.scp"].append(f"{utterance.id} {path}\n")
            tables["text"].append(f"{utterance.id} {' '.join(utterance.transcript)}\n")
            tables["utt2spk"].append(f"{utterance.id} {utterance.speaker}\n")
    for name, lines in tables.items():
        (folder / name).write_text("".join(sorted(lines)))


def write_parts(arguments: argparse.Namespace, folder: Path) -> None:
    """Write the two data directories, and the test's sentences for the language model."""
    by_speaker = defaultdict(list)
    for utterance in read_corpus(arguments.data).utterances:
        by_speaker[utterance.speaker].append(utterance)
    names = sorted(by_speaker, key=lambda name: zlib.crc32(name.encode()))
    speakers = [by_speaker[name] for name in names]
    write_part(folder / "train", speakers[:TRAINING_SPEAKERS], arguments.minutes, arguments.rate, 1)
    others = speakers[TRAINING_SPEAKERS:][: arguments.test_speakers]
    write_part(folder / "test", others, 1, arguments.rate, 10 ** (-arguments.quieter / 20))
    # All the corpus's sentences, so that its words are known and no one sentence is likely.
    lines = (" ".join(one.transcript) + "\n" for speaker in speakers for one in speaker)
    (folder / "sentences.txt").write_text("".join(lines))


def kaldis_best_wer(folder: Path, scripts: Path, lm: Path, rate: int) -> float:
    """Train and decode with Kaldi's own scripts, and return the lowest WER of any LM weight."""
    kaldi = folder / "kaldi"
    if not kaldi.exists():
        kaldi.mkdir()
        for name in ("steps", "utils"):
            (kaldi / name).symlink_to(scripts.resolve() / name)
        (kaldi / "path.sh").touch()
        (kaldi / "mfcc.conf").write_text(f"--use-energy=false\n--sample-frequency={rate}\n")
        measure("cp -r ../train ../test .", cwd=kaldi)
        language = "--lexicon=../work/prepared/lexicon.txt", f"--lm={lm}", "--dir=lang"
        measure(*NNETBUILD, "lang", *language, "--oov=<UNK>", "--oov-phone=SPN", cwd=kaldi)
        measure(KALDI_MONOPHONES.format(weights=" ".join(map(str, LM_WEIGHTS))), cwd=kaldi)
    references = read_transcripts(folder / "test/text")
    results = (read_transcripts(kaldi / f"words.{weight}") for weight in LM_WEIGHTS)
    return min(score(references, words, SCORING).wer for words in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="A training set with many speakers")
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("scripts", type=Path, help="Kaldi's egs/wsj/s5")
    parser.add_argument("folder", type=Path, help="Keeps the data and Kaldi's run for next time")
    parser.add_argument("--minutes", type=float, default=4, help="Of each training speaker")
    parser.add_argument("--test-speakers", type=int, default=10, help="Each gives a minute")
    parser.add_argument("--rate", type=int, default=16000)
    parser.add_argument("--quieter", type=float, default=0, help="dB, for the test speakers")
    parser.add_argument("--lm", type=Path, help="Default: a trigram of all the corpus's text")
    arguments, flags = parser.parse_known_args()
    folder = arguments.folder.resolve()
    if not folder.exists():
        write_parts(arguments, folder)

    language = ("--lm", arguments.lm.resolve()) if arguments.lm else ("--text", "sentences.txt")
    inputs = "--train=train", "--test=test", "--lexicon", arguments.lexicon.resolve(), *language
    options = "--dir=work", "--threads=1", "--set=score.same_words=O=OH", *flags
    usage = measure(ROOT / "recipes/custom/run.sh", *inputs, *options, cwd=folder)
    ours = json.loads((folder / "work/decode/results.json").read_text())["wer"]
    print(f"recipes/custom: {ours:.2f}% in {usage.cpu:.0f} CPU seconds", flush=True)
    lm = (arguments.lm or folder / "work/prepared/lm.arpa").resolve()
    theirs = kaldis_best_wer(folder, arguments.scripts, lm, arguments.rate)
    print(f"Kaldi's monophones: {theirs:.2f}%")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Usage: adapting.py MODEL_DIR [FLAG...]. Adapt the Mini LibriSpeech model to AN4, judged by Vosk.

The model is exported, and loses its tree and its lexicon. It is then given a trigram of AN4's
training transcripts and the one word that it lacks, once alone and once with the training audio.
The flags go to that second `nnetbuild adapt`. Both networks are also scored with AN4's own language
model, in which all words are equally likely. `nnetbuild graph` builds that one, with the tree.
"""

import filecmp
import json
import shutil
import sys
import tempfile
from pathlib import Path

import soundfile
import vosk
from timing import NNETBUILD, ROOT, SHARED, measure

from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings

NEW_WORD = "RUBOUT"
NEW_PHONES = "R AH1 B AW2 T"


def words_in_vosk(model: Path, corpus: Corpus) -> dict[str, list[str]]:
    loaded = vosk.Model(str(model))
    heard = {}
    for utterance in corpus.utterances:
        samples, rate = soundfile.read(utterance.audio.source, dtype="int16")
        recognizer = vosk.KaldiRecognizer(loaded, rate)
        results = []
        for start in range(0, len(samples), rate // 5):
            if recognizer.AcceptWaveform(samples[start : start + rate // 5].tobytes()):
                results.append(recognizer.Result())
        results.append(recognizer.FinalResult())
        heard[utterance.id] = " ".join(json.loads(text)["text"] for text in results).split()
    return heard


def report(name: str, model: Path, corpus: Corpus) -> float:
    """Print a model's errors, and how it does on the new word. Return its WER."""
    said = {utterance.id: utterance.transcript for utterance in corpus.utterances}
    heard = words_in_vosk(model, corpus)
    result = score(said, heard, ScoreSettings(same_words=("O=OH",), ignored_words=("<UNK>",)))
    counts = [(said[key].count(NEW_WORD), heard[key].count(NEW_WORD)) for key in said]
    times_said, times_heard = map(sum, zip(*counts, strict=True))
    right = sum(map(min, counts))
    print(f"{name}: {result}")
    print(f"  {NEW_WORD}: {right} of {times_said} found, {times_heard - right} false", flush=True)
    return result.wer


def with_graph_of_an4(model: Path, folder: Path, runs: tuple[str, ...]) -> None:
    """Replace the graph in the output of each run by one of AN4's own language model."""
    words = {line.split()[0] for line in (folder / "lexicon.txt").read_text().splitlines()}
    lines = (SHARED / "mini-librispeech/librispeech-lexicon.txt").read_text().splitlines()
    lines = [line for line in lines if line.split()[0] in words] + [f"{NEW_WORD} {NEW_PHONES}"]
    (folder / "stressed.txt").write_text("\n".join(lines))
    lexicon = "--lexicon=stressed.txt", f"--phone-symbol-table={model}/phones.txt"
    measure(*NNETBUILD, "lang", *lexicon, "--lm=lm.arpa", "--dir=lang", cwd=folder)
    measure(*NNETBUILD, "graph", f"--model={model}", "--lang=lang", "--dir=graph", cwd=folder)
    for run in runs:
        shutil.rmtree(folder / run / "model/rescore", ignore_errors=True)
        shutil.copytree(folder / "graph", folder / run / "model/graph", dirs_exist_ok=True)


def main() -> None:
    model, *flags = sys.argv[1:] or sys.exit(__doc__)
    vosk.SetLogLevel(-1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(ROOT / "recipes/an4/local/prepare_data.sh", SHARED / "data/an4", folder)
        test = read_corpus(folder / "test")
        exported = folder / "exported"
        measure(*NNETBUILD, "export", model, exported, "--format=vosk")
        for pattern in ("tree", "*lexicon*", "L*.fst"):
            for path in list(exported.rglob(pattern)):
                path.unlink()

        (folder / "new_words.txt").write_text(f"{NEW_WORD} {NEW_PHONES}\n")
        adapt = *NNETBUILD, "adapt", exported, "--threads=1"
        grammar = "--text=train/text", "--text-weight=1", "--lexicon=new_words.txt"
        measure(*adapt, *grammar, "--dir=before", cwd=folder)
        before = report("before", folder / "before/model", test)
        audio = "--data=train", "--same-words=O=OH", *flags
        usage = measure(*adapt, *grammar, *audio, "--dir=after", cwd=folder)
        after = report("after", folder / "after/model", test)

        graphs = (folder / run / "model/graph/HCLG.fst" for run in ("before", "after"))
        if not filecmp.cmp(*graphs, shallow=False):
            sys.exit("the two graphs differ")
        outcome = json.loads((folder / "after/adaptation.json").read_text())
        held_out = (f"{key} {outcome[key]['wer']}" for key in ("before", "with_new_graph", "after"))
        print("adapt's own held-out WERs:", ", ".join(held_out))
        print(f"{after / before:.2f} of the errors remain, with the same graph")
        print(f"adapting took {usage.cpu:.0f} CPU seconds and {usage.megabytes:.0f} MB", flush=True)

        runs = "before", "after"
        with_graph_of_an4(ModelDirectory.find(Path(model)).root.absolute(), folder, runs)
        for run in runs:
            report(f"{run}, with AN4's language model", folder / run / "model", test)


if __name__ == "__main__":
    main()

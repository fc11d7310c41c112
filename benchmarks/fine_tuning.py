#!/usr/bin/env python3
"""Fine-tune Kaldi's AN4 chain model for one epoch on 300 transcripts, and score it in Kaldi.

This is done on the speech as it is, and then on the same speech cut to the telephone band.
"""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
from timing import NNETBUILD, ROOT, SHARED, measure

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.text import read_symbols
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings

AN4 = SHARED / "kaldi-an4"


def cut_to_telephone_band(data: Path) -> None:
    lines = []
    for key, path in (line.split(None, 1) for line in (data / "wav.scp").read_text().splitlines()):
        samples, rate = soundfile.read(path)
        hertz = np.fft.rfftfreq(len(samples), 1 / rate)
        spectrum = np.fft.rfft(samples) * ((hertz >= 300) & (hertz <= 3400))
        soundfile.write(data / f"{key}.wav", np.fft.irfft(spectrum, len(samples)), rate)
        lines.append(f"{key} {data / key}.wav\n")
    (data / "wav.scp").write_text("".join(lines))


def error_rate_in_kaldi(model: str, folder: Path) -> float:
    measure(
        "compute-mfcc-feats --config=an4/conf/mfcc_hires_test.conf scp:test/wav.scp ark:feats\n"
        "compute-cmvn-stats --spk2utt=ark:an4/test_hires/spk2utt ark:feats ark:cmvn\n"
        "apply-cmvn --utt2spk=ark:test/utt2spk ark:cmvn ark:feats ark:- | nnet3-latgen-faster "
        "--acoustic-scale=1 --beam=15 --max-active=7000 --lattice-beam=1 "
        "--frame-subsampling-factor=3 --allow-partial=true "
        f"{model}/final.mdl an4/chain/graph/HCLG.fst ark:- ark:/dev/null ark,t:words",
        cwd=folder,
    )
    names = {str(n): word for word, n in read_symbols(AN4 / "lang/words.txt").items()}
    numbered = read_transcripts(folder / "words")
    heard = {key: [names[n] for n in numbers] for key, numbers in numbered.items()}
    truth = read_transcripts(folder / "test/text")
    return score(truth, heard, ScoreSettings(same_words=("O=OH",))).wer


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "an4").symlink_to(AN4)
        measure(ROOT / "recipes/an4/local/prepare_data.sh", SHARED / "data/an4", folder)
        for table in (folder / "train").iterdir():
            lines = table.read_text().splitlines(keepends=True)
            table.write_text("".join(lines[n * len(lines) // 300] for n in range(300)))
        for condition in ("clean", "telephone"):
            for data in ("train", "test") if condition == "telephone" else ():
                cut_to_telephone_band(folder / data)
            flags = "--net=an4/chain/final.mdl", "--lang=an4/lang", "--data=train", "--epochs=1"
            measure(*NNETBUILD, "train", *flags, f"--dir={condition}", cwd=folder)
            before = error_rate_in_kaldi("an4/chain", folder)
            after = error_rate_in_kaldi(condition, folder)
            print(f"{condition}: {before:.2f}% before, {after:.2f}% after", flush=True)


if __name__ == "__main__":
    main()

"""Small corpora, shard sets of them, and ways to compare the two."""

import numpy as np
import soundfile

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.io.tables import read_table
from tests.support.commands import run_ok
from tests.support.files import write_matrices

SAMPLES = (3000 * np.random.default_rng(0).normal(size=16000)).astype(np.int16)


def write_noise(path, seconds, seed=0, channels=1):
    """Write white noise at 8 kHz, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = round(8000 * seconds), channels
    soundfile.write(path, np.random.default_rng(seed).integers(-9999, 9999, shape, np.int16), 8000)
    return path


def audio_data(folder, count=12):
    """Write a data directory of short recordings by two speakers, and return it."""
    keys = [f"u{number:02d}" for number in range(count)]
    files = [write_noise(folder / f"{key}.wav", 0.2 + n % 3 / 10, n) for n, key in enumerate(keys)]
    (folder / "wav.scp").write_text("".join(f"{file.stem} {file}\n" for file in files))
    (folder / "text").write_text("".join(f"{key} ONE TWO\n" for key in keys))
    (folder / "utt2spk").write_text("".join(f"{key} s{n % 2}\n" for n, key in enumerate(keys)))
    return folder


def one_recording(folder):
    """Write a data directory whose only utterance, "a", is SAMPLES at 16 kHz, and return it."""
    folder.mkdir()
    soundfile.write(folder / "a.wav", SAMPLES, 16000)
    (folder / "wav.scp").write_text(f"a {folder}/a.wav\n")
    (folder / "text").write_text("a HELLO\n")
    return folder


def features_of(data, *options):
    """Run `features` into the folder "features" beside `data`, and return them by id."""
    out = data.parent / "features"
    run_ok("features", "--data", data, "--dir", out, *options)
    return dict(read_table(f"scp:{out}/feats.scp"))


def feature_data(folder, keys, frames=10):
    """Write a data directory of random features, (frames, 4), and return it."""
    random = np.random.default_rng(0)
    write_matrices(folder / "feats.ark", {key: random.normal(size=(frames, 4)) for key in keys})
    return folder


def shard(*arguments, count=3):
    """Run `shard` and return OUT, which is the last argument that is not a string."""
    run_ok("shard", *arguments, "--num-shards", count)
    return [argument for argument in arguments if not isinstance(argument, str)][-1]


def contents(data, **options):
    """Return all that a corpus gives its readers, by id."""
    corpus = read_corpus(data, allow_pipes=True, **options)
    if corpus.has_features:
        features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions(norm_vars=True)))
        values = map(features.frames, corpus.utterances)
    else:
        values = (np.append(*AudioReader().read(u.audio)) for u in corpus.utterances)
    pairs = zip(corpus.utterances, values, strict=True)
    return {u.id: (u.speaker, u.words, u.copy_of, value.tobytes()) for u, value in pairs}


def files_in(folder):
    """Return the bytes of every file below a folder, by its relative path."""
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def flipped(data, position=None):
    """Return the bytes with one bit changed, by default in the middle."""
    data = bytearray(data)
    data[len(data) // 2 if position is None else position] ^= 1
    return bytes(data)

import numpy as np
import soundfile

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from tests.support.commands import run_ok
from tests.support.files import write_matrices


def write_noise(path, seconds, seed=0, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = round(8000 * seconds), channels
    soundfile.write(path, np.random.default_rng(seed).integers(-9999, 9999, shape, np.int16), 8000)
    return path


def audio_data(folder, count=12):
    keys = [f"u{number:02d}" for number in range(count)]
    files = [write_noise(folder / f"{key}.wav", 0.2 + n % 3 / 10, n) for n, key in enumerate(keys)]
    (folder / "wav.scp").write_text("".join(f"{file.stem} {file}\n" for file in files))
    (folder / "text").write_text("".join(f"{key} ONE TWO\n" for key in keys))
    (folder / "utt2spk").write_text("".join(f"{key} s{n % 2}\n" for n, key in enumerate(keys)))
    return folder


def feature_data(folder, keys, frames=10):
    random = np.random.default_rng(0)
    write_matrices(folder / "feats.ark", {key: random.normal(size=(frames, 4)) for key in keys})
    return folder


def shard(*arguments, count=3):
    """The last path is OUT, and options follow it."""
    run_ok("shard", *arguments, "--num-shards", count)
    return [argument for argument in arguments if not isinstance(argument, str)][-1]


def contents(data, **options):
    """All that a corpus gives its readers."""
    corpus = read_corpus(data, allow_pipes=True, **options)
    if corpus.has_features:
        values = map(
            CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions(norm_vars=True))).frames,
            corpus.utterances,
        )
    else:
        values = (np.append(*AudioReader().read(u.audio)) for u in corpus.utterances)
    pairs = zip(corpus.utterances, values, strict=True)
    return {u.id: (u.speaker, u.words, u.copy_of, value.tobytes()) for u, value in pairs}


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def flipped(data, position=None):
    data = bytearray(data)
    data[len(data) // 2 if position is None else position] ^= 1
    return bytes(data)

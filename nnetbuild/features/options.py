"""Options of features, their perturbation and their normalization, under Kaldi's names."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.errors import InputError, located
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.flags import format_flags, read_flags
from nnetbuild.io.text import read_text
from nnetbuild.settings import setting

log = logging.getLogger(__name__)

FEATURE_TYPES = ("fbank", "mfcc")
_WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")
_USUAL_FILES = ("mfcc_hires.conf", "mfcc.conf", "fbank.conf")
_DEEPEST_MODEL = 3  # Kaldi's are in exp/chain/NAME, beside conf.
_ONLY_FOR = {"fbank": ("use_log_fbank", "use_power"), "mfcc": ("num_ceps", "cepstral_lifter")}


def recorded_options(directory: Path) -> Path | None:
    """The fbank.conf or mfcc.conf of a model, a data directory or a shard set, if it has one."""
    if is_shard_set(directory):
        shards, names = ShardSet.open(directory), (f"conf/{kind}.conf" for kind in FEATURE_TYPES)
        return next((shards.local(name) for name in names if shards.files_under(name)), None)
    folders = (directory, directory / "conf")
    paths = (folder / f"{kind}.conf" for folder in folders for kind in FEATURE_TYPES)
    return next((path for path in paths if path.is_file()), None)


def frame_seconds(*folders: Path) -> float:
    """By the first folder that records its features, whatever other options those have."""
    for path in filter(None, map(recorded_options, folders)):
        shifts = re.findall(
            r"^[^#\n]*--frame[-_]shift=([0-9]+\.?[0-9]*)", read_text(path), re.MULTILINE
        )
        return float(shifts[-1] if shifts else FeatureOptions().frame_shift) / 1000
    return FeatureOptions().frame_shift / 1000


@dataclass(frozen=True, kw_only=True)
class FeatureOptions:
    type: str = setting("fbank", choices=FEATURE_TYPES)
    sample_frequency: float = setting(
        16000.0, "Other rates are resampled", at_least=1000, at_most=4e5
    )
    allow_downsample: bool = setting(True)
    allow_upsample: bool = setting(True)
    frame_length: float = setting(25.0, "Milliseconds", at_least=2, at_most=1000)
    frame_shift: float = setting(10.0, "Milliseconds", at_least=1, at_most=1000)
    dither: float = setting(1.0, "Seeded by the utterance id", at_least=0, at_most=1000)
    preemphasis_coefficient: float = setting(0.97, at_least=0, at_most=1)
    remove_dc_offset: bool = setting(True)
    window_type: str = setting("povey", choices=_WINDOWS)
    blackman_coeff: float = setting(0.42)
    round_to_power_of_two: bool = setting(True)
    snip_edges: bool = setting(True)
    num_mel_bins: int = setting(23, at_least=3, at_most=1000)
    low_freq: float = setting(20.0, at_least=0)
    high_freq: float = setting(0.0, "If not positive, an offset from the Nyquist frequency")
    use_energy: bool | None = setting(None, "Default: true for mfcc, false for fbank")
    energy_floor: float = setting(0.0, at_least=0)
    raw_energy: bool = setting(True)
    htk_compat: bool = setting(False)
    use_log_fbank: bool | None = setting(None, "fbank only. Default: true")
    use_power: bool | None = setting(None, "fbank only. Default: true")
    num_ceps: int | None = setting(None, "mfcc only. Default: 13", at_least=1)
    cepstral_lifter: float | None = setting(None, "mfcc only. Default: 22", at_least=0)

    def __post_init__(self) -> None:
        for kind, names in _ONLY_FOR.items():
            for name in names:
                if kind != self.type and getattr(self, name) is not None:
                    raise InputError(f"{name.replace('_', '-')} applies to {kind} features only")
        nyquist = self.sample_frequency / 2
        if not self.low_freq < self.top_frequency <= nyquist:
            raise InputError(
                f"the mel filters run from {self.low_freq:g} to {self.top_frequency:g} Hz, but "
                f"must rise and end by {nyquist:g} Hz; change low-freq or high-freq"
            )
        if self.type == "mfcc" and (self.num_ceps or 13) > self.num_mel_bins:
            raise InputError(f"num-ceps cannot exceed num-mel-bins={self.num_mel_bins}")

    @property
    def top_frequency(self) -> float:
        return self.high_freq + (0 if self.high_freq > 0 else self.sample_frequency / 2)

    @classmethod
    def read(cls, path: Path, kind: str) -> "FeatureOptions":
        values = read_flags(path, cls)
        with located(path):
            return cls(**{"type": kind, **values})

    @property
    def dim(self) -> int:
        if self.type == "mfcc":
            return self.num_ceps or 13
        return self.num_mel_bins + bool(self.use_energy)

    @classmethod
    def of_model(cls, folder: Path, dim: int) -> "FeatureOptions":
        """Those beside it, or else those of its dimension in a conf folder above it."""
        if path := recorded_options(folder):
            return cls.read(path, path.stem)
        for parent in folder.absolute().parents[:_DEEPEST_MODEL]:
            for path in filter(Path.is_file, (parent / "conf" / name for name in _USUAL_FILES)):
                if (options := cls.read(path, path.stem.partition("_")[0])).dim == dim:
                    log.warning("the model's features are taken to be those of %s", path)
                    return options
        raise InputError(
            "the data is audio, and there is no fbank.conf or mfcc.conf beside the model to say "
            "which features it takes; give --mfcc-config or --fbank-config",
            folder,
        )

    def write(self, directory: Path) -> None:
        """As fbank.conf or mfcc.conf, which Kaldi's programs read too."""
        flags = [flag for flag in format_flags(self) if not flag.startswith("--type=")]
        write_lines(directory / f"{self.type}.conf", flags)
        for other in set(FEATURE_TYPES) - {self.type}:
            (directory / f"{other}.conf").unlink(missing_ok=True)


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    speeds: tuple[float, ...] = setting(
        (1.0,), "Make a copy at each speed, such as 0.9,1,1.1", at_least=0.5, at_most=2
    )
    volume: bool = setting(False, "Scale each utterance by a random factor from 0.125 to 2")

    def __post_init__(self) -> None:
        if not self.speeds or len(set(self.speeds)) < len(self.speeds):
            raise InputError("speeds must list one speed or more, each once")


@dataclass(frozen=True, kw_only=True)
class CmvnOptions:
    norm_means: bool = setting(True, "Subtract each speaker's mean")
    norm_vars: bool = setting(False, "Divide by each speaker's standard deviation")

    def __post_init__(self) -> None:
        if self.norm_vars and not self.norm_means:
            raise InputError("norm-vars=true needs norm-means=true")

    @classmethod
    def find(cls, directory: Path) -> "CmvnOptions | None":
        path = directory / "cmvn_opts"
        if not path.is_file():
            return None
        values = read_flags(path, cls)
        with located(path):
            return cls(**values)

    def write(self, directory: Path) -> None:
        write_lines(directory / "cmvn_opts", [" ".join(format_flags(self))])

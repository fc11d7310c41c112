"""Options of features, their perturbation and their normalization, under Kaldi's names."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.features.samples import KALDI_CUTOFFS
from nnetbuild.io.flags import read_flags
from nnetbuild.settings import setting, settings_of

_DIMENSION_LIST = re.compile(r"[0-9]{1,9}(:[0-9]{1,9})*")
_WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")
# A conf that we wrote lists every option, even these. Any other was written for Kaldi.
_ALWAYS_RECORDED = {"allow_upsample", "blackman_coeff", "raw_energy", "round_to_power_of_two"}
_KALDIS_WAYS: dict[str, Any] = {"channel": 0, "resampler": "kaldi"}  # Its defaults, not ours.


@dataclass(frozen=True, kw_only=True)
class FeatureOptions:
    """How frames are computed from samples."""

    type: str = setting("fbank", choices=tuple(FEATURE_TYPES))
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
    channel: int | None = setting(
        None, "From 0. Default: the channels' mean, but 0 with a conf for Kaldi", at_least=-1
    )
    resampler: str | None = setting(
        None,
        "soxr, kaldi or kaldi-online. Default: soxr, but kaldi with a conf for Kaldi",
        choices=("soxr", *KALDI_CUTOFFS),
    )

    def __post_init__(self) -> None:
        if self.channel == -1:  # Kaldi's default, with which it takes the first.
            object.__setattr__(self, "channel", 0)
        for type_name, feature_type in FEATURE_TYPES.items():
            for name in feature_type.exclusive_options:
                if type_name != self.type and getattr(self, name) is not None:
                    flag = name.replace("_", "-")
                    raise InputError(f"{flag} applies to {type_name} features only")
        nyquist = self.sample_frequency / 2
        if not self.low_freq < self.top_frequency <= nyquist:
            raise InputError(
                f"the mel filters run from {self.low_freq:g} to {self.top_frequency:g} Hz, but "
                f"must rise and end by {nyquist:g} Hz; change low-freq or high-freq"
            )
        if self.type == "mfcc" and self.dim > self.num_mel_bins:
            raise InputError(f"num-ceps cannot exceed num-mel-bins={self.num_mel_bins}")

    @property
    def top_frequency(self) -> float:
        """Where the highest mel filter ends, in Hz."""
        return self.high_freq + (0 if self.high_freq > 0 else self.sample_frequency / 2)

    @property
    def dim(self) -> int:
        """The dimension of a frame."""
        return FEATURE_TYPES[self.type].dim(self)

    @classmethod
    def read(cls, path: Path, feature_type: str) -> "FeatureOptions":
        """Return the options in one of Kaldi's files, which do not say their type of feature."""
        given = read_flags(path, _OptionsFile)
        values = {name: value for name, value in given.items() if name in settings_of(cls)}
        if not values.keys() >= _ALWAYS_RECORDED:
            values = _KALDIS_WAYS | values
        with located(path):
            return cls(**{"type": feature_type, **values})


@dataclass(frozen=True, kw_only=True)
class _OptionsFile(FeatureOptions):
    """A conf may also have these options of Kaldi's, at values that change nothing."""

    vtln_warp: float = setting(1.0, choices=(1.0,))
    vtln_low: float = setting(100.0)
    vtln_high: float = setting(-500.0)
    subtract_mean: bool = setting(False, choices=(False,))
    min_duration: float = setting(0.0, choices=(0.0,))
    max_feature_vectors: int = setting(-1)
    debug_mel: bool = setting(False)
    print_args: bool = setting(True)
    verbose: int = setting(0)


@dataclass(frozen=True, kw_only=True)
class OptionsWithPitch(FeatureOptions):
    """Those of a model whose frames end in pitch features. No recipe sets them."""

    pitch: PitchOptions

    def __post_init__(self) -> None:
        for name in ("sample_frequency", "frame_shift"):
            own, others = getattr(self.pitch, name), getattr(self, name)
            if own != others:
                flag = name.replace("_", "-")
                raise InputError(f"{flag} is {own:g} for pitch, but {others:g} for {self.type}")

    @property
    def dim(self) -> int:
        """The dimension of a frame, with the pitch."""
        return super().dim + self.pitch.dim

    @classmethod
    def of(cls, others: FeatureOptions, pitch: PitchOptions) -> "OptionsWithPitch":
        """Return the options that append pitch to other features."""
        return cls(**asdict(others), pitch=pitch)


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    """Which altered copies of the training audio to make."""

    speeds: tuple[float, ...] = setting(
        (1.0,), "Make a copy at each speed, such as 0.9,1,1.1", at_least=0.5, at_most=2
    )
    volume: bool = setting(False, "Scale each utterance by a random factor from 0.125 to 2")

    def __post_init__(self) -> None:
        if not self.speeds or len(set(self.speeds)) < len(self.speeds):
            raise InputError("speeds must list one speed or more, each once")


@dataclass(frozen=True, kw_only=True)
class CmvnOptions:
    """How frames are normalized."""

    norm_means: bool = setting(True, "Subtract each speaker's mean")
    norm_vars: bool = setting(False, "Divide by each speaker's standard deviation")
    skip_dims: str | None = setting(None, "Dimensions to leave as they are, such as 13:14:15")

    def __post_init__(self) -> None:
        if self.norm_vars and not self.norm_means:
            raise InputError("norm-vars=true needs norm-means=true")
        if self.skip_dims and not _DIMENSION_LIST.fullmatch(self.skip_dims):
            raise InputError(f"skip-dims must be like 13:14:15, not {quoted(self.skip_dims)}")

    def skipped(self, dim: int) -> list[int]:
        """Return the dimensions that are left as they are, having checked them against `dim`."""
        dimensions = [int(text) for text in self.skip_dims.split(":")] if self.skip_dims else []
        if dimensions and max(dimensions) >= dim:
            raise InputError(
                f"skip-dims has {max(dimensions)}, but the last dimension is {dim - 1}"
            )
        return dimensions


NO_CMVN = CmvnOptions(norm_means=False)
USUAL_FEATURES = FeatureOptions(num_mel_bins=40)  # What a command computes if given no config.

"""The options of pitch.conf, under Kaldi's names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnetbuild.errors import InputError, located
from nnetbuild.io.flags import read_flags
from nnetbuild.settings import setting

_MOST_FRAMES = 10_000


@dataclass(frozen=True, kw_only=True)
class PitchOptions:
    """How the pitch is tracked, and which features are made of the track."""

    sample_frequency: float = setting(16000.0, at_least=1000, at_most=4e5)
    frame_length: float = setting(25.0, "Milliseconds", at_least=2, at_most=1000)
    frame_shift: float = setting(10.0, "Milliseconds", at_least=1, at_most=1000)
    snip_edges: bool = setting(True)
    preemphasis_coefficient: float = setting(0.0, at_least=0, at_most=1)

    resample_frequency: float = setting(4000.0, at_least=1000, at_most=48000)
    lowpass_cutoff: float = setting(1000.0, at_least=100)
    lowpass_filter_width: int = setting(1, at_least=1, at_most=100)
    upsample_filter_width: int = setting(5, at_least=1, at_most=100)
    min_f0: float = setting(50.0, at_least=10)
    max_f0: float = setting(400.0, at_most=4000)
    delta_pitch: float = setting(0.005, "The relative step between candidates", at_least=0.001)
    soft_min_f0: float = setting(10.0, "How much low candidates are disfavoured", at_least=0)
    penalty_factor: float = setting(0.1, "The cost of a change in pitch", above=0)
    nccf_ballast: float = setting(7000.0, "How much quiet frames are discounted", at_least=0)
    nccf_ballast_online: bool = setting(False, "Judge a frame's loudness by no later samples")
    recompute_frame: int = setting(500, at_least=0, at_most=_MOST_FRAMES)
    max_frames_latency: int = setting(0, at_least=0, at_most=_MOST_FRAMES)
    frames_per_chunk: int = setting(0, "Default: 20", at_least=0, at_most=_MOST_FRAMES)
    simulate_first_pass_online: bool = setting(False, "The features are always a first pass's")

    add_pov_feature: bool = setting(True)
    pov_scale: float = setting(2.0)
    pov_offset: float = setting(0.0)
    add_normalized_log_pitch: bool = setting(True)
    pitch_scale: float = setting(2.0)
    normalization_left_context: int = setting(75, at_least=0, at_most=_MOST_FRAMES)
    normalization_right_context: int = setting(75, at_least=0, at_most=_MOST_FRAMES)
    add_delta_pitch: bool = setting(True)
    delta_pitch_scale: float = setting(10.0)
    delta_pitch_noise_stddev: float = setting(0.005, at_least=0)
    delta_window: int = setting(2, at_least=1, at_most=100)
    add_raw_log_pitch: bool = setting(False)
    delay: int = setting(0, "Frames by which the features lag", at_least=0, at_most=_MOST_FRAMES)

    def __post_init__(self) -> None:
        if not self.dim:
            raise InputError("every pitch feature is turned off")
        if self.min_f0 >= self.max_f0:
            raise InputError("min-f0 must be below max-f0")
        if 2 * self.lowpass_cutoff > min(self.resample_frequency, self.sample_frequency):
            raise InputError("lowpass-cutoff must be at most half of resample-frequency")
        if self.upsample_filter_width * self.max_f0 > 2 * self.resample_frequency:
            raise InputError("max-f0 is too high for resample-frequency and upsample-filter-width")

    @property
    def dim(self) -> int:
        """The number of features."""
        voicing_and_pitch = self.add_pov_feature + self.add_normalized_log_pitch
        return voicing_and_pitch + self.add_delta_pitch + self.add_raw_log_pitch

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the options in one of Kaldi's files."""
        values = read_flags(path, cls)
        with located(path):
            return cls(**values)

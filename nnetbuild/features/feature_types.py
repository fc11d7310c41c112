"""The types of feature: the pieces that turn samples into frames.

To add one, write a subclass of `FeatureType` and list it in `FEATURE_TYPES`. The recipe's
`features.type`, the flag `--NAME-config` and the file NAME.conf follow from that.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import kaldi_native_fbank
import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.features.pieces import Piece, joined

if TYPE_CHECKING:
    from nnetbuild.features.options import FeatureOptions

USUAL_NUM_CEPS = 13
_SAMPLES_AT_ONCE = 1 << 20  # The library copies them, and gives an array for each frame.
_MEL_BREAK_FREQUENCY = 700


class FeatureType(Piece):
    """Turns samples, (samples,) at the options' rate, into frames, (frames, dim)."""

    plural: ClassVar[str]  # What the help calls these features.
    exclusive_options: ClassVar[tuple[str, ...]] = ()  # Fields of FeatureOptions for it alone.

    @abstractmethod
    def __init__(self, options: "FeatureOptions") -> None: ...

    @staticmethod
    @abstractmethod
    def dim(options: "FeatureOptions") -> int:
        """Return the dimension of a frame."""

    @staticmethod
    @abstractmethod
    def check(options: "FeatureOptions") -> None:
        """Raise an InputError unless these features can be computed with the options."""


class _MelFeatures(FeatureType):
    """Features that kaldi-native-fbank computes from mel filters."""

    library_options: ClassVar[Any]
    library_computer: ClassVar[Any]

    def __init__(self, options: "FeatureOptions") -> None:
        self._rate = options.sample_frequency
        self._computer = self.library_computer(self._translated(options))
        self._frames_taken = 0

    def accept(self, block: Array) -> Array:
        frames = []
        for start in range(0, len(block), _SAMPLES_AT_ONCE):
            samples = block[start : start + _SAMPLES_AT_ONCE].data  # Quicker for it than a list.
            self._computer.accept_waveform(self._rate, samples)
            frames.append(self._take_frames())
        return joined(frames)

    def finish(self) -> Array:
        self._computer.input_finished()
        return self._take_frames()

    @staticmethod
    def check(options: "FeatureOptions") -> None:
        # The library ends the process if a mel filter holds no FFT bin.
        fft_size = int(options.sample_frequency * 0.001 * options.frame_length)
        if options.round_to_power_of_two:
            fft_size = 1 << (fft_size - 1).bit_length()
        elif fft_size % 2:
            raise InputError("a frame needs an even number of samples, or round-to-power-of-two")
        bins = _mel(np.arange(fft_size // 2) * options.sample_frequency / fft_size)
        low, high = _mel(np.array([options.low_freq, options.top_frequency]))
        edges = np.linspace(low, high, options.num_mel_bins + 2)
        is_in_filter = (bins > edges[:-2, None]) & (bins < edges[2:, None])  # (filters, bins)
        if not is_in_filter.any(axis=1).all():
            raise InputError(
                f"num-mel-bins={options.num_mel_bins} is too many for this frame length"
            )

    def _take_frames(self) -> Array:
        """Return the frames that are ready, and let the library forget them."""
        ready = range(self._frames_taken, self._computer.num_frames_ready)
        frames = np.array([self._computer.get_frame(index) for index in ready], np.float32)
        self._computer.pop(len(ready))
        self._frames_taken = ready.stop
        return frames

    def _translated(self, options: "FeatureOptions") -> Any:
        """Return the options as the library's own object."""
        translated = self.library_options()

        framing = translated.frame_opts
        framing.dither = 0  # The library's noise has no seed, so an earlier piece adds ours.
        framing.samp_freq = options.sample_frequency
        framing.frame_length_ms = options.frame_length
        framing.frame_shift_ms = options.frame_shift
        framing.preemph_coeff = options.preemphasis_coefficient
        framing.remove_dc_offset = options.remove_dc_offset
        framing.window_type = options.window_type
        framing.blackman_coeff = options.blackman_coeff
        framing.round_to_power_of_two = options.round_to_power_of_two
        framing.snip_edges = options.snip_edges

        filters = translated.mel_opts
        filters.num_bins = options.num_mel_bins
        filters.low_freq = options.low_freq
        filters.high_freq = options.high_freq

        shared = ("use_energy", "energy_floor", "raw_energy", "htk_compat")
        for name in shared + self.exclusive_options:
            if getattr(options, name) is not None:  # None leaves the library's default.
                setattr(translated, name, getattr(options, name))
        return translated


def _mel(frequencies: Array) -> Array:
    """Return frequencies in Hz on the mel scale, up to a constant factor."""
    mels: Array = np.log1p(frequencies / _MEL_BREAK_FREQUENCY)
    return mels


class Fbank(_MelFeatures):
    """The log energies of mel filters, as Kaldi's `compute-fbank-feats` gives them."""

    plural = "filterbanks"
    exclusive_options = ("use_log_fbank", "use_power")
    library_options = kaldi_native_fbank.FbankOptions
    library_computer = kaldi_native_fbank.OnlineFbank

    @staticmethod
    def dim(options: "FeatureOptions") -> int:
        return options.num_mel_bins + (1 if options.use_energy else 0)


class Mfcc(_MelFeatures):
    """Mel cepstra, as Kaldi's `compute-mfcc-feats` gives them."""

    plural = "MFCCs"
    exclusive_options = ("num_ceps", "cepstral_lifter")
    library_options = kaldi_native_fbank.MfccOptions
    library_computer = kaldi_native_fbank.OnlineMfcc

    @staticmethod
    def dim(options: "FeatureOptions") -> int:
        return options.num_ceps or USUAL_NUM_CEPS


FEATURE_TYPES: dict[str, type[FeatureType]] = {"fbank": Fbank, "mfcc": Mfcc}

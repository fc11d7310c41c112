"""The piece that turns samples into pitch features."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING, Piece, joined
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.features.pitch.tracking import Track, Tracker
from nnetbuild.features.samples import SincResampler, generator_for

_USUAL_CHUNK_FRAMES = 20  # What Vosk takes at a time.


class PitchFeatures(Piece):
    """Turns samples at the options' rate into (frames, options.dim).

    A frame is made from the track as it stands when the frame's right context has come. The track
    moves on by whole chunks, so the features do not depend on how the samples were cut up.
    """

    def __init__(self, options: PitchOptions, utterance_id: str = "") -> None:
        self._options = options
        self._resampler = SincResampler(
            options.sample_frequency,
            options.resample_frequency,
            options.lowpass_cutoff,
            options.lowpass_filter_width,
        )
        self._tracker = Tracker(options)
        self._random = generator_for(utterance_id, 1)
        milliseconds = (options.frames_per_chunk or _USUAL_CHUNK_FRAMES) * options.frame_shift
        self._chunk = int(options.sample_frequency * milliseconds / 1000)
        self._waiting = NOTHING
        self._num_given = 0

    def accept(self, block: Array) -> Array:
        samples = np.concatenate([self._waiting, block])
        end = len(samples) - len(samples) % self._chunk
        self._waiting = samples[end:]
        chunks = samples[:end].reshape(-1, self._chunk)
        return joined([self._frames_after(self._resampler.accept(chunk)) for chunk in chunks])

    def finish(self) -> Array:
        self._tracker.accept(self._resampler.accept(self._waiting), is_last=False)
        return self._frames_after(self._resampler.finish(), is_last=True)

    def _frames_after(self, resampled: Array, *, is_last: bool = False) -> Array:
        options = self._options
        track = self._tracker.accept(resampled, is_last=is_last)
        end = track.first + len(track.log_pitch) + options.delay
        end -= 0 if is_last else options.normalization_right_context
        if end <= self._num_given or not len(track.log_pitch):
            return NOTHING
        frames = np.maximum(np.arange(self._num_given, end) - options.delay, 0)
        self._num_given = end
        reach = max(options.normalization_left_context, options.delta_window)
        self._tracker.forget_before(int(frames[-1]) - reach)
        return self._features_of(track, frames - track.first)

    def _features_of(self, track: Track, rows: Array) -> Array:
        options = self._options
        columns = []
        if options.add_pov_feature:
            voicing = (1.0001 - track.correlation[rows].clip(-1, 1)) ** 0.15 - 1
            columns.append(options.pov_scale * voicing + options.pov_offset)
        if options.add_normalized_log_pitch:
            relative = track.log_pitch[rows] - self._average_around(track, rows)
            columns.append(options.pitch_scale * relative)
        if options.add_delta_pitch:
            offsets = np.arange(-options.delta_window, options.delta_window + 1)
            windows = track.log_pitch.take(rows[:, None] + offsets, mode="clip")
            slopes = windows @ offsets / (offsets @ offsets)
            noise = options.delta_pitch_noise_stddev * self._random.standard_normal(len(rows))
            columns.append(options.delta_pitch_scale * (slopes + noise))
        if options.add_raw_log_pitch:
            columns.append(track.log_pitch[rows])
        return np.column_stack(columns).astype(np.float32)

    def _average_around(self, track: Track, rows: Array) -> Array:
        """Return the mean log pitch near each row, in which voiced frames count the most."""
        weights = _probability_of_voicing(track.correlation)
        terms = np.column_stack([weights * track.log_pitch, weights])
        sums = np.pad(np.cumsum(terms, axis=0), [(1, 0), (0, 0)])
        starts = np.maximum(rows - self._options.normalization_left_context, 0)
        ends = np.minimum(rows + self._options.normalization_right_context + 1, len(weights))
        totals = sums[ends] - sums[starts]
        averages: Array = totals[:, 0] / totals[:, 1]
        return averages


def _probability_of_voicing(correlations: Array) -> Array:
    """Apply the curve that the method's authors fitted to the Keele database."""
    size = np.minimum(abs(correlations), 1)
    near_one = 5.4 * np.exp(7.5 * (size - 1)) + 4.2 * np.exp(20 * (size - 1))
    log_odds = 4.8 * size - 5.2 + near_one - 2 * np.exp(-10 * size)
    probabilities: Array = 1 / (1 + np.exp(-log_odds))
    return probabilities

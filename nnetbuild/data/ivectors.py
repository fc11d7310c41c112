"""I-vectors from Kaldi's tables."""

from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.io.reader import Array, Reader
from nnetbuild.io.tables import read_table, require_finite
from nnetbuild.io.text import read_keyed

_MARGIN_FRAMES = 50  # How far online i-vectors may stop short, as in Kaldi.


class Ivectors:
    """One vector for each utterance. Of online i-vectors, Kaldi takes a chunk's middle one."""

    def __init__(
        self, fixed: str | None, utt2spk: str | None, online: str | None, period: int | None
    ) -> None:
        if fixed and online:
            raise InputError("give --ivectors or --online-ivectors, not both")
        if bool(online) != bool(period):
            raise InputError("--online-ivectors and --online-ivector-period go together")
        if utt2spk and not fixed:
            raise InputError("--utt2spk applies only with --ivectors")
        self._source, self._period = fixed or online, period
        read = Reader.vector if fixed else Reader.matrix
        self._table = dict(read_table(self._source, read)) if self._source else {}
        lines = read_keyed(Path(utt2spk.split(":", 1)[-1])) if utt2spk else ()
        self._speakers = {key: speaker for _, key, speaker in lines}

    def __bool__(self) -> bool:
        return self._source is not None

    def of(self, utterance: str, frames: int) -> Array:
        key = self._speakers.get(utterance, utterance)
        if key not in self._table or not len(self._table[key]):
            raise InputError(f"{self._source} has no i-vector for {quoted(key)}")
        value = self._table[key]
        require_finite(value)
        if not self._period:
            return value
        if len(value) * self._period + _MARGIN_FRAMES < frames:
            raise InputError(
                f"{len(value)} i-vectors at a period of {self._period} do not cover {frames} frames"
            )
        middle: Array = value[min(frames // 2 // self._period, len(value) - 1)]
        return middle

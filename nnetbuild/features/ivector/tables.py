"""I-vectors from Kaldi's tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import RandomAccessTable, require_finite
from nnetbuild.io.text import read_count, read_keyed, read_text
from nnetbuild.settings import setting

IVECTOR_NODE = "ivector"
EXTRACTOR_ID_FILE = "final.ie.id"
_MARGIN_FRAMES = 50  # How far online i-vectors may stop short, as in Kaldi.


@dataclass(frozen=True, kw_only=True)
class IvectorOptions:
    ivectors: str | None = setting(None, "A table with a vector for each utterance or speaker")
    online_ivectors: str | None = setting(None, "A table with a matrix for each utterance")
    online_ivector_period: int | None = setting(None, "Frames between its rows", at_least=1)
    online_ivector_dir: Path | None = setting(
        None, "In place of those two: a directory with ivector_online.scp and ivector_period"
    )

    def __post_init__(self) -> None:
        if sum(map(bool, (self.ivectors, self.online_ivectors, self.online_ivector_dir))) > 1:
            raise InputError("give only one of --ivectors, --online-ivectors, --online-ivector-dir")
        if bool(self.online_ivectors) != bool(self.online_ivector_period):
            raise InputError("--online-ivectors and --online-ivector-period go together")

    @property
    def table(self) -> str | None:
        if self.online_ivector_dir:
            return f"scp:{self.online_ivector_dir / 'ivector_online.scp'}"
        return self.ivectors or self.online_ivectors or None


class Track(NamedTuple):
    """The i-vectors of one utterance."""

    rows: Array
    period: int

    def at(self, frame: int) -> Array:
        row: Array = self.rows[min(frame // self.period, len(self.rows) - 1)]
        return row


class Ivectors:
    """False if the options name no table."""

    def __init__(self, options: IvectorOptions, utt2spk: str | None = None) -> None:
        if utt2spk and not options.ivectors:
            raise InputError("--utt2spk applies only with --ivectors")
        self.source, self.folder = options.table, options.online_ivector_dir
        self._period = options.online_ivector_period
        if self.folder:
            self._period = read_count(self.folder / "ivector_period")
        read = Reader.matrix if self._period else Reader.vector
        self._table = RandomAccessTable(self.source, read) if self.source else None
        lines = read_keyed(Path(utt2spk.split(":", 1)[-1])) if utt2spk else ()
        self._speakers = {key: speaker for _, key, speaker in lines}
        self._dim: int | None = None

    def __bool__(self) -> bool:
        return self.source is not None

    def files(self) -> Iterator[Path]:
        if self.folder:
            yield self.folder / "ivector_period"
        if self._table:
            yield from self._table.files()

    def fit(self, dim: int | None) -> None:
        """Check against a network whose i-vectors have this dimension, or which takes none."""
        if self and dim is None:
            raise InputError("i-vectors are given, but the network has no input 'ivector'")
        if dim and not self:
            raise InputError(
                "the network takes i-vectors; give --ivectors, --online-ivectors or "
                "--online-ivector-dir"
            )
        self._dim = dim

    def check_extractor(self, model_folder: Path) -> None:
        """Another extractor's i-vectors have the right size, and mean nothing to the model."""
        files = [folder / EXTRACTOR_ID_FILE for folder in (self.folder, model_folder) if folder]
        if len({read_text(file).strip() for file in files if file.is_file()}) > 1:
            raise InputError(
                f"the model knows another extractor's i-vectors ({files[1]})", files[0]
            )

    def track(self, utterance: str, frames: int, speaker: str | None = None) -> Track:
        """A fixed i-vector is the utterance's own, or else its speaker's."""
        keys = [self._speakers.get(utterance, utterance)]
        if speaker and speaker != utterance and not self._period:
            keys.append(speaker)
        found = (self._table.get(key) for key in keys if self._table)
        value = next((value for value in found if value is not None and len(value)), None)
        if value is None:
            raise InputError(f"{self.source} has no i-vector for {' or '.join(map(quoted, keys))}")
        require_finite(value)
        if self._dim and value.shape[-1] != self._dim:
            raise InputError(
                f"{self.source} has i-vectors of dimension {value.shape[-1]}, "
                f"but the network takes {self._dim}"
            )
        if not self._period:
            return Track(value[None], 1)
        if len(value) * self._period + _MARGIN_FRAMES < frames:
            raise InputError(
                f"{len(value)} i-vectors at a period of {self._period} do not cover {frames} frames"
            )
        return Track(value, self._period)

    def inputs(self, utterance: str, frames: int, speaker: str | None = None) -> dict[str, Array]:
        """By node, for an utterance that is one chunk. As in Kaldi, its middle frame counts."""
        if not self or not frames:
            return {}
        return {IVECTOR_NODE: self.track(utterance, frames, speaker).at(frames // 2)}

"""I-vectors from Kaldi's tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import read_utt2spk
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import RandomAccessTable, require_finite
from nnetbuild.io.text import read_count
from nnetbuild.settings import setting

IVECTOR_NODE = "ivector"
# The files of a directory of online i-vectors.
SCRIPT_FILE = "ivector_online.scp"
PERIOD_FILE = "ivector_period"
EXTRACTOR_ID_FILE = "final.ie.id"
_MARGIN_FRAMES = 50  # How far online i-vectors may stop short, as in Kaldi.


@dataclass(frozen=True, kw_only=True)
class IvectorOptions:
    """Where i-vectors are stored, under the names of Kaldi's options."""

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
        """The specifier of the table, or None if no i-vectors are given."""
        if self.online_ivector_dir:
            return f"scp:{self.online_ivector_dir / SCRIPT_FILE}"
        return self.ivectors or self.online_ivectors or None


class Track(NamedTuple):
    """The i-vectors of one utterance: a row for every `period` frames, or one for all."""

    rows: Array  # (rows, dim)
    period: int

    def at(self, frame: int) -> Array:
        """Return the i-vector, (dim,), of an input frame."""
        row: Array = self.rows[min(frame // self.period, len(self.rows) - 1)]
        return row


# A network's inputs besides its features, by the name of their node. A fixed one is (dim,).
FurtherInputs = Mapping[str, Array | Track]


class Ivectors:
    """A table of i-vectors. It is false if the options name none.

    `utt2spk` is a specifier of the speakers under which utterances are looked up.
    """

    def __init__(
        self,
        options: IvectorOptions | None = None,
        utt2spk: str | None = None,
        *,
        allow_pipes: bool = False,
    ) -> None:
        options = options or IvectorOptions()
        if utt2spk and not options.ivectors:
            raise InputError("--utt2spk applies only with --ivectors")
        self.folder = options.online_ivector_dir
        self._specifier = options.table
        self._period = options.online_ivector_period  # None for i-vectors that do not change.
        if self.folder:
            self._period = read_count(self.folder / PERIOD_FILE)
        self._table = None
        if self._specifier:
            read = Reader.matrix if self._period else Reader.vector
            self._table = RandomAccessTable(self._specifier, read, allow_pipes=allow_pipes)
        self._speakers = read_utt2spk(Path(utt2spk.split(":", 1)[-1])) if utt2spk else {}
        self._dim: int | None = None

    def __bool__(self) -> bool:
        return self._table is not None

    def files(self) -> list[Path]:
        """Return the files that the i-vectors are read from."""
        files = [self.folder / PERIOD_FILE] if self.folder else []
        return files + (self._table.files() if self._table else [])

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

    def track(self, utterance_id: str, num_frames: int, speaker: str | None = None) -> Track:
        """Return an utterance's i-vectors, having checked them."""
        value = self._look_up(utterance_id, speaker)
        require_finite(value)
        if self._dim and value.shape[-1] != self._dim:
            raise InputError(
                f"{self._specifier} has i-vectors of dimension {value.shape[-1]}, "
                f"but the network takes {self._dim}"
            )
        if not self._period:
            return Track(value[None], 1)
        if len(value) * self._period + _MARGIN_FRAMES < num_frames:
            raise InputError(
                f"{len(value)} i-vectors at a period of {self._period} "
                f"do not cover {num_frames} frames"
            )
        return Track(value, self._period)

    def inputs(
        self, utterance_id: str, num_frames: int, speaker: str | None = None
    ) -> FurtherInputs:
        """Return an utterance's i-vectors under their node's name, or nothing if there are none."""
        if not self or not num_frames:
            return {}
        track = self.track(utterance_id, num_frames, speaker)
        return {IVECTOR_NODE: track if self._period else track.at(0)}

    def _look_up(self, utterance_id: str, speaker: str | None) -> Array:
        """Return the table's entry. A fixed i-vector may be stored under the speaker."""
        keys = [self._speakers.get(utterance_id, utterance_id)]
        if speaker and speaker != utterance_id and not self._period:
            keys.append(speaker)
        for key in keys:
            value = self._table.get(key) if self._table else None
            if value is not None and len(value):
                return value
        raise InputError(f"{self._specifier} has no i-vector for {' or '.join(map(quoted, keys))}")

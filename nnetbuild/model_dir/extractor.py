"""An i-vector extractor's directory: ours, Kaldi's, or the `ivector` folder of a Vosk model."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError, located
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.ivector.extractor import Extractor
from nnetbuild.features.ivector.front_end import FrontEnd
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.online_cmvn import OnlineCmvnOptions
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.recorded import options_file, record_options, recorded_options
from nnetbuild.features.splicing import SpliceOptions
from nnetbuild.hmm.gmm import Mixture
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.flags import format_flags, read_flags
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.io.objects import reading_object, writing_object
from nnetbuild.io.streams import open_file
from nnetbuild.io.text import read_text
from nnetbuild.model_dir.cmvn_files import (
    read_global_statistics,
    read_matrix,
    write_global_statistics,
)
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.model_dir.kaldi_conf import KaldiConf
from nnetbuild.model_dir.layouts import Layout
from nnetbuild.model_dir.subspace_file import read_subspace, write_subspace

_NOT_ONE_EXTRACTOR = "these files are not of one extractor"
_USUAL_PITCH_DIM = 3


class ExtractorDirectory:
    """Checks, reads and writes the files of an extractor. The folder need not exist yet."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.subspace = root / "final.ie"
        self.ubm = root / "final.dubm"
        self.transform = root / "final.mat"
        self.global_statistics = root / "global_cmvn.stats"
        self.cmvn_options = root / "online_cmvn.conf"
        self.splice_line = root / "splice_opts"  # For Kaldi's scripts.
        self.splice_options = root / "splice.conf"  # For Kaldi's programs, and Vosk.
        self.normalizes_both = root / "online_cmvn_iextractor"  # Only its presence matters.
        self.id = Layout(root).extractor_id
        self.flags = KaldiConf.of({})  # Those of the online decoder that the extractor is for.
        self.pitch_dim = _USUAL_PITCH_DIM  # Further features that its model may take.

    def follow(self, flags: KaldiConf, further_folders: Sequence[Path]) -> None:
        """Use the options that an online decoder has for the extractor, and the files they name."""
        self.flags = flags
        binaries_first = [self.root, *further_folders]
        self.subspace = flags.file("ivector-extractor", binaries_first) or self.subspace
        self.ubm = flags.file("diag-ubm", binaries_first) or self.ubm
        self.transform = flags.file("lda-matrix", binaries_first) or self.transform
        statistics = flags.file("global-cmvn-stats", [self.root])
        self.global_statistics = statistics or self.global_statistics
        confs_first = [*further_folders, self.root]
        self.cmvn_options = flags.file("cmvn-config", confs_first) or self.cmvn_options
        self.splice_options = flags.file("splice-config", confs_first) or self.splice_options

    def read_options(self) -> OnlineIvectorOptions:
        """Return the options that the extractor is applied with."""
        return OnlineIvectorOptions(**self.flags.fields_of(OnlineIvectorOptions))

    def required_files(self) -> list[Path]:
        """Return the files that `read` needs."""
        return [
            self.subspace,
            self.ubm,
            self.transform,
            self.global_statistics,
            self.cmvn_options,
            self._splice_file,
        ]

    @property
    def _splice_file(self) -> Path:
        if self.flags.texts():
            return self.splice_options
        only_conf = self.splice_options.exists() and not self.splice_line.exists()
        return self.splice_options if only_conf else self.splice_line

    @property
    def _is_both_normalized(self) -> bool:
        """Whether the statistics get CMVN too. An online decoder goes by its option alone."""
        if self.flags.texts():
            return bool(self.flags.value("online-cmvn-iextractor", bool, False))
        return self.normalizes_both.exists()

    @property
    def feature_options_file(self) -> Path | None:
        """The file that records the extractor's features. Kaldi's directories have none."""
        return recorded_options(self.root)

    def read(self) -> Extractor:
        """Return the extractor, having checked that its files fit each other."""
        if not self.root.is_dir():
            raise InputError("there is no such directory; give that of an extractor", self.root)
        if missing := [path.name for path in self.required_files() if not path.exists()]:
            raise InputError(
                f"this is not a whole i-vector extractor: it lacks {', '.join(missing)}", self.root
            )
        front_end = self._read_front_end()
        with reading_object(self.subspace) as reader:
            subspace = read_subspace(reader)
        num_gaussians, dim, _ = subspace.projections.shape
        if len(front_end.transform) != dim:
            raise InputError(
                f"it gives frames of dimension {len(front_end.transform)}, "
                f"but {self.subspace.name} takes {dim}; {_NOT_ONE_EXTRACTOR}",
                self.transform,
            )
        return Extractor(front_end, self._read_ubm(num_gaussians, dim), subspace)

    def _read_ubm(self, num_gaussians: int, dim: int) -> Mixture:
        with reading_object(self.ubm) as reader, np.errstate(all="ignore"):
            reader.subject = f"read at {self.subspace.name}'s dimension of {dim}"
            ubm = Mixture.read(reader, dim)
            if not np.isfinite(ubm.coefficients).all():
                raise InputError("a value is huge or not a number; the file is damaged", self.ubm)
        if len(ubm.weights) != num_gaussians:
            raise InputError(
                f"it has {len(ubm.weights)} Gaussians, but {self.subspace.name} has "
                f"{num_gaussians}; {_NOT_ONE_EXTRACTOR}",
                self.ubm,
            )
        return ubm

    def _read_front_end(self) -> FrontEnd:
        front_end = FrontEnd(
            cmvn=OnlineCmvnOptions.read(self.cmvn_options),
            global_statistics=read_global_statistics(self.global_statistics),
            splice=SpliceOptions(**read_flags(self._splice_file, SpliceOptions)),
            transform=read_matrix(self.transform),
            normalizes_both=self._is_both_normalized,
        )
        dim = front_end.feature_dim
        with located(self.cmvn_options):
            front_end.cmvn.skipped(dim)
        width = front_end.splice.width
        columns = front_end.transform.shape[1]
        if columns not in (width * dim, width * dim + 1):
            raise InputError(
                f"it has {columns} columns, but {self._splice_file.name} joins {width} frames and "
                f"{self.global_statistics.name} has dimension {dim}; {_NOT_ONE_EXTRACTOR}",
                self.transform,
            )
        return front_end

    def read_id(self) -> str:
        """Return what tells this extractor from others: as recorded, or as Kaldi computes it."""
        recorded = read_text(self.id).strip() if self.id.is_file() else ""
        if recorded:
            return recorded
        with open_file(self.subspace) as file:
            return hashlib.md5(file.read(), usedforsecurity=False).hexdigest()

    def has_made(self, folder: Path) -> bool:
        """Whether a directory of i-vectors says that it comes from this extractor."""
        recorded = Layout(folder).extractor_id
        return recorded.is_file() and read_text(recorded).strip() == self.read_id()

    def read_for_features(self, dim: int) -> Extractor:
        """Return the extractor, which skips the pitch in features of this dimension, if any."""
        extractor = self.read()
        if extractor.front_end.feature_dim + self.pitch_dim != dim:
            return extractor
        return replace(
            extractor, front_end=replace(extractor.front_end, num_skipped=self.pitch_dim)
        )

    def read_for_network(self, feature_dim: int, ivector_dim: int) -> Extractor:
        """Return the extractor, having checked it against the dimensions of a network's inputs."""
        extractor = self.read_for_features(feature_dim)
        takes, gives = extractor.front_end.feature_dim, extractor.subspace.ivector_dim
        if (takes, gives) != (feature_dim, ivector_dim):
            hint = "; is pitch.conf missing?" if feature_dim == takes + _USUAL_PITCH_DIM else ""
            raise InputError(
                f"this extractor makes i-vectors of dimension {gives} from features of dimension "
                f"{takes}, but the network takes {ivector_dim} and {feature_dim}{hint}",
                self.root,
            )
        return extractor

    def read_feature_options(self) -> FeatureOptions:
        """Return the options that make the extractor's features from audio."""
        if path := self.feature_options_file:
            return FeatureOptions.read(path, path.stem)
        raise InputError(
            "the data is audio, and there is no fbank.conf or mfcc.conf beside the extractor to "
            "say which features it takes; give --mfcc-config or --fbank-config",
            self.root,
        )

    def refuse_to_replace(self) -> None:
        """Raise an InputError if there is an extractor or a model here already."""
        refuse_if_present(self.root, [self.subspace.name], "another extractor's directory")
        refuse_if_present(self.root, [Layout(self.root).model.name], "a model's directory")

    def write(self, extractor: Extractor, features: FeatureOptions | Path | None = None) -> None:
        """Write an extractor, in place of any other, with its features' options or their file.

        final.ie goes first and comes last, so a directory that has it is whole.
        """
        for path in (self.subspace, self.id, self.normalizes_both):
            path.unlink(missing_ok=True)
        self._write_front_end(extractor.front_end)
        self._write_feature_options(features)
        with writing_object(self.ubm) as writer:
            extractor.ubm.write(writer)
        with writing_object(self.subspace) as writer:
            write_subspace(writer, extractor.subspace, extractor.ubm.weights)
        write_lines(self.id, [self.read_id()])

    def copy_from(self, source: "ExtractorDirectory") -> None:
        """Become a copy of another extractor. As in `write`, final.ie goes first and comes last."""
        if self.root.resolve() == source.root.resolve():
            return
        targets = self._possible_files()
        for target in reversed(targets):
            target.unlink(missing_ok=True)
        for path, target in zip(source._possible_files(), targets, strict=True):
            copy_if_present(path, target)
        if source._is_both_normalized:
            write_lines(self.normalizes_both, [])
        else:
            self.normalizes_both.unlink(missing_ok=True)

    def _possible_files(self) -> list[Path]:
        return [
            *(options_file(self.root, feature_type) for feature_type in FEATURE_TYPES),
            self.ubm,
            self.transform,
            self.global_statistics,
            self.cmvn_options,
            self.splice_line,
            self.splice_options,
            self.normalizes_both,
            self.id,
            self.subspace,
        ]

    def _write_front_end(self, front_end: FrontEnd) -> None:
        write_lines(self.cmvn_options, format_flags(front_end.cmvn))
        write_global_statistics(self.global_statistics, front_end.global_statistics)
        write_lines(self.splice_line, [" ".join(format_flags(front_end.splice))])
        write_lines(self.splice_options, format_flags(front_end.splice))
        with writing_object(self.transform) as writer:
            writer.matrix(front_end.transform)
        if front_end.normalizes_both:
            write_lines(self.normalizes_both, [])

    def _write_feature_options(self, features: FeatureOptions | Path | None) -> None:
        if isinstance(features, FeatureOptions):
            record_options(features, self.root)
            return
        for feature_type in FEATURE_TYPES:
            if features and features.stem == feature_type:
                copy_if_present(features, options_file(self.root, feature_type))
            else:
                options_file(self.root, feature_type).unlink(missing_ok=True)


def extractor_of(model: ModelDirectory) -> ExtractorDirectory | None:
    """Return the extractor that goes with a model directory, if any. It must be the model's own."""
    files = model.files
    if not files.extractor.is_dir():
        return _extractor_nearby(files)
    extractor = ExtractorDirectory(files.extractor)
    extractor.follow(files.extractor_flags(), [files.feature_options_folder])
    pitch = model.read_pitch_options()
    if pitch or files.is_deployed:
        extractor.pitch_dim = pitch.dim if pitch else 0
    model.check_extractor_in(extractor.root)
    return extractor


def find_extractor(path: Path) -> tuple[ExtractorDirectory, ModelDirectory | None]:
    """Return the extractor that a user names, and its model if they named that."""
    own = ExtractorDirectory(path)
    if own.subspace.exists():
        return own, None
    model = ModelDirectory.find(path)
    extractor = extractor_of(model) if model.files.model.exists() else None
    return (extractor, model) if extractor else (own, None)


def _extractor_nearby(files: Layout) -> ExtractorDirectory | None:
    """Return an extractor with the model's id from where Kaldi keeps it: exp/nnet3/extractor."""
    if not files.extractor_id.is_file():
        return None
    wanted = read_text(files.extractor_id).strip()
    for pattern in ("*extractor*", "../*extractor*", "../../*/*extractor*"):
        for folder in sorted(files.root.glob(pattern)):
            extractor = ExtractorDirectory(folder)
            if os.path.isfile(extractor.subspace) and extractor.read_id() == wanted:
                return extractor
    return None

"""The file, such as fbank.conf, that records how some features were computed."""

import logging
import re
from dataclasses import asdict
from pathlib import Path

from nnetbuild.data.shards.sets import ShardSet, is_shard_set
from nnetbuild.errors import InputError, some_of
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.options import FeatureOptions, OptionsWithPitch
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.flags import HIDDEN_FROM_KALDI, format_flags
from nnetbuild.io.reads import is_present
from nnetbuild.io.text import read_text

log = logging.getLogger(__name__)

_FRAME_SHIFT = re.compile(r"^[^#\n]*--frame[-_]shift=([0-9]+\.?[0-9]*)", re.MULTILINE)
_HARMLESS_DIFFERENCES = ("dither", "allow_downsample", "allow_upsample", "channel", "resampler")
_NOT_FOR_THE_FILE = ("--type=", "--pitch=")
_UNKNOWN_ONLINE = ("--channel=", "--resampler=")  # Vosk and Kaldi's online decoder refuse these.


def options_file(folder: Path, feature_type: str) -> Path:
    """Return the file in `folder` that would hold the options of this type of feature."""
    return folder / f"{feature_type}.conf"


def pitch_file(folder: Path) -> Path:
    """Return the file in `folder` that would hold the options of appended pitch features."""
    return options_file(folder, "pitch")


def recorded_options(directory: Path) -> Path | None:
    """Return the options file of a directory or a shard set, which may be in its conf folder."""
    if is_shard_set(directory):
        shards = ShardSet.open(directory)
        names = (str(options_file(Path("conf"), name)) for name in FEATURE_TYPES)
        return next((shards.local(name) for name in names if shards.files_under(name)), None)
    folders = (directory, directory / "conf")
    paths = (options_file(folder, name) for folder in folders for name in FEATURE_TYPES)
    return next(filter(is_present, paths), None)


def record_options(options: FeatureOptions, folder: Path) -> None:
    """Write the options as Kaldi's programs read them, in place of those of any other type."""
    flags = [flag for flag in format_flags(options) if not flag.startswith(_NOT_FOR_THE_FILE)]
    lines = (
        HIDDEN_FROM_KALDI + flag if flag.startswith(_UNKNOWN_ONLINE) else flag for flag in flags
    )
    write_lines(options_file(folder, options.type), lines)
    if isinstance(options, OptionsWithPitch):
        write_lines(pitch_file(folder), format_flags(options.pitch))
    for other_type in FEATURE_TYPES.keys() - {options.type}:
        options_file(folder, other_type).unlink(missing_ok=True)


def frame_shift_seconds(path: Path | None) -> float:
    """Return the frame shift in an options file, even one with options that we do not know."""
    shifts = _FRAME_SHIFT.findall(read_text(path)) if path else []
    milliseconds = float(shifts[-1]) if shifts else FeatureOptions().frame_shift
    return milliseconds / 1000


def compare_options(of_data: Path, of_model: Path) -> None:
    """Refuse features of another type than the model's, and warn of other differences."""
    if of_data.stem != of_model.stem:
        raise InputError(
            f"these are {of_data.stem} features, but the model takes {of_model.stem}", of_data
        )
    try:
        given = asdict(FeatureOptions.read(of_data, of_data.stem))
        expected = asdict(FeatureOptions.read(of_model, of_model.stem))
    except InputError:
        return  # Kaldi has further options, and the features exist already.
    compared = (name for name in given if name not in _HARMLESS_DIFFERENCES)
    different = [name for name in compared if given[name] != expected[name]]
    if different:
        log.warning("%s differs from the model's %s in %s", of_data, of_model, some_of(different))

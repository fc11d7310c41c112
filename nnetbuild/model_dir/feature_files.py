"""The files that say which features a model takes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nnetbuild.errors import InputError, located
from nnetbuild.features.options import FeatureOptions, OptionsWithPitch
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.io.reads import is_present
from nnetbuild.model_dir.layouts import FeatureFiles, Layout

log = logging.getLogger(__name__)

# Kaldi's recipes keep these in conf/, beside exp/chain/NAME. The likeliest come first.
_KALDI_FEATURE_FILES = {"mfcc_hires.conf": "mfcc", "mfcc.conf": "mfcc", "fbank.conf": "fbank"}
_KALDI_PITCH_FILES = ("online_pitch.conf", "pitch.conf")
_KALDI_MODEL_DEPTH = 3


def read_feature_options(files: Layout, dim: int) -> FeatureOptions:
    """Return a model's own options, or else those of dimension `dim` in a conf/ above it."""
    if own := files.feature_files():
        return _own_options(files, own, dim)
    for found in _files_of_kaldis_recipe(files.root):
        options = _read(found)
        if options.dim == dim:
            paths = " and ".join(str(path) for path in (found.options, found.pitch_options) if path)
            log.warning("the model's features are taken to be those of %s", paths)
            return options
    raise InputError(
        "the data is audio, and there is no fbank.conf or mfcc.conf beside the model to say "
        "which features it takes; give --mfcc-config or --fbank-config",
        files.root,
    )


def read_pitch_options(features: FeatureFiles) -> PitchOptions:
    """Return the options of the pitch features, which the model must have."""
    return PitchOptions.read(features.pitch_options) if features.pitch_options else PitchOptions()


def _own_options(files: Layout, own: FeatureFiles, dim: int) -> FeatureOptions:
    options = _read(own)
    if options.dim != dim and own.has_pitch and not files.is_deployed:
        options = _read(own._replace(has_pitch=False))  # Another model's pitch.conf lies there.
    if options.dim != dim:
        with_pitch = ", pitch included," if isinstance(options, OptionsWithPitch) else ","
        raise InputError(
            f"these features have dimension {options.dim}{with_pitch} but the model takes {dim}; "
            "the file is cut short or is another model's, or pitch.conf is missing or extra",
            own.options or files.decoder_flags().path,
        )
    if not files.is_deployed:
        return options
    if isinstance(options, OptionsWithPitch):  # An online decoder has chunks of its own.
        options = replace(options, pitch=replace(options.pitch, frames_per_chunk=0))
    if files.is_vosk:
        options = replace(options, allow_downsample=True)
    return replace(options, resampler="kaldi-online") if options.resampler == "kaldi" else options


def _read(features: FeatureFiles) -> FeatureOptions:
    if features.options:
        options = FeatureOptions.read(features.options, features.type)
    else:
        options = FeatureOptions(type=features.type, channel=0, resampler="kaldi")
    if not features.has_pitch:
        return options
    with located(features.pitch_options or features.options):
        return OptionsWithPitch.of(options, read_pitch_options(features))


def _files_of_kaldis_recipe(root: Path) -> Iterator[FeatureFiles]:
    for parent in root.absolute().parents[:_KALDI_MODEL_DEPTH]:
        folder = parent / "conf"
        pitch = next(filter(is_present, (folder / name for name in _KALDI_PITCH_FILES)), None)
        for name, feature_type in _KALDI_FEATURE_FILES.items():
            if is_present(folder / name):
                yield FeatureFiles(feature_type, folder / name)
                if pitch:
                    yield FeatureFiles(feature_type, folder / name, True, pitch)

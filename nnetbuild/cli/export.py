"""The `export` command."""

import logging
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import torch

from nnetbuild.cli.arguments import variables_of
from nnetbuild.errors import InputError, located
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import load

log = logging.getLogger(__name__)


def run_export(arguments: Namespace) -> None:
    """Write a network as an ONNX file."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("export needs onnx and onnxruntime: pip install 'nnetbuild[onnx]'")
    from nnetbuild.export.onnx_file import export_onnx

    torch.manual_seed(arguments.seed or 0)
    network = load(arguments.model, variables=variables_of(arguments))
    stride = arguments.frame_subsampling_factor
    if stride == 1:
        _mention_subsampling(Path(arguments.model))
    with located(arguments.model):
        export_onnx(network, arguments.out, stride=stride, int8=arguments.int8)


def _mention_subsampling(model: Path) -> None:
    """Tell the user if the model is meant to be decoded at a lower frame rate."""
    factor = ModelDirectory.find(model).read_subsampling()
    if factor > 1:
        log.info("this gives every frame; to decode, use --frame-subsampling-factor %d", factor)

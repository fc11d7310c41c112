"""The `export` command."""

import logging
from argparse import Namespace
from pathlib import Path

import torch

from nnetbuild.cli.arguments import variables_of
from nnetbuild.cli.models import network_named
from nnetbuild.errors import InputError, located
from nnetbuild.export.requirements import require_onnx
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import load
from nnetbuild.recognize.deployment import ExportJob, export_for_vosk
from nnetbuild.recognize.rescoring import Rescoring

log = logging.getLogger(__name__)

_OWN_OPTIONS = {"onnx": ("int8", "set"), "vosk": ("graph", "rescore", "old_lm")}


def run_export(arguments: Namespace) -> None:
    """Write a network as an ONNX file, or a whole model as a directory for Vosk."""
    for output_format, names in _OWN_OPTIONS.items():
        for name in names:
            if output_format != arguments.format and getattr(arguments, name):
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} applies only with --format {output_format}")
    if arguments.format == "vosk":
        _export_directory(arguments)
    else:
        _export_onnx(arguments)


def _export_directory(arguments: Namespace) -> None:
    if arguments.old_lm and not arguments.rescore:
        raise InputError("--old-lm applies only with --rescore")
    model = ModelDirectory.find(Path(arguments.model))
    job = ExportJob(
        model=model.with_subsampling(arguments.frame_subsampling_factor),
        directory=arguments.out,
        graph=arguments.graph,
        rescoring=Rescoring(arguments.rescore, arguments.old_lm) if arguments.rescore else None,
    )
    export_for_vosk(job)


def _export_onnx(arguments: Namespace) -> None:
    require_onnx("export")
    from nnetbuild.export.onnx_file import export_onnx

    torch.manual_seed(arguments.seed or 0)
    network = load(network_named(arguments.model), variables=variables_of(arguments))
    stride = arguments.frame_subsampling_factor or 1
    if stride == 1:
        _mention_subsampling(Path(arguments.model))
    with located(arguments.model):
        export_onnx(network, arguments.out, stride=stride, int8=arguments.int8)


def _mention_subsampling(model: Path) -> None:
    """Tell the user if the model is meant to be decoded at a lower frame rate."""
    factor = ModelDirectory.find(model).read_subsampling()
    if factor > 1:
        log.info("this gives every frame; to decode, use --frame-subsampling-factor %d", factor)

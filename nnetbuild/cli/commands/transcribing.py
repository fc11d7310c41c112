"""The arguments of `transcribe`."""

import argparse
from pathlib import Path

from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import command
from nnetbuild.search.endpoints import EndpointRules
from nnetbuild.search.settings import SearchSettings

_FORMATS = ("text", "json", "ctm", "srt", "vtt")


@command("transcribe", "transcribing", "Turn audio files, a corpus or a stream into text")
def _transcribe(parser: Parser) -> None:
    parser.add_argument(
        "work",
        type=Path,
        metavar="WORK",
        help="A recipe's work directory, model or checkpoint, or a Vosk or Kaldi directory",
    )
    parser.add_argument(
        "audio",
        type=Path,
        nargs="+",
        metavar="AUDIO",
        help="An audio file, a data directory or manifest, or - for standard input",
    )
    parser.option("format", str, ", ".join(_FORMATS), "text", choices=_FORMATS)
    doc = "A phrase on each line. Only those are recognised, and other speech is [unk]"
    parser.option("grammar", Path, doc, metavar="FILE")
    parser.channel()
    parser.option(
        "stream", bool, "Read WAV or 16-bit samples, and print each utterance as it ends", False
    )
    doc = "Of a stream of bare samples. Default: the model's"
    parser.option("sample-rate", int, doc, metavar="HZ", at_least=1)
    parser.runtime()
    parser.settings("search", SearchSettings)
    endpoints = parser.add_argument_group(
        "endpoints of a stream",
        "Kaldi's options, such as --endpoint.rule2.min-trailing-silence=0.3",
    )
    for name in EndpointRules().flag_names():
        endpoints.add_argument(f"--endpoint.{name}", help=argparse.SUPPRESS)

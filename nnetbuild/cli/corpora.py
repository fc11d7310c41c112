"""The commands `prepare`, `lm`, `transcribe` and `report`."""

import json
from argparse import Namespace
from pathlib import Path

from nnetbuild.cli.arguments import given
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.timed_text import ctm_lines, srt_lines
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.parallel.devices import use_threads
from nnetbuild.prepare.custom_recipe import prepare
from nnetbuild.recognize.transcription import Transcriber
from nnetbuild.report.page import REPORT_FILE, write_report
from nnetbuild.search.settings import SearchSettings


def run_prepare(arguments: Namespace) -> None:
    prepare(arguments.train, arguments.test, arguments.lexicon, arguments.lm, arguments.dir)


def run_lm(arguments: Namespace) -> None:
    sentences = read_transcripts(arguments.text).values()
    if not any(sentences):
        raise InputError("there are no words; expected 'utterance words' lines", arguments.text)
    marks = ("<s>", "</s>")
    plain = ([word for word in words if word not in marks] for words in sentences)
    write_lines(arguments.out, arpa_lines(plain, arguments.order))


def run_transcribe(arguments: Namespace) -> None:
    files: list[Path] = arguments.audio
    if arguments.format == "srt" and len(files) > 1:
        raise InputError("subtitles are of one recording; give one file at a time")
    if missing := [file for file in files if not file.exists()]:
        raise InputError("there is no such file", missing[0])
    use_threads(arguments.threads)
    search = given(arguments, SearchSettings)
    transcribe = Transcriber(arguments.work, device=arguments.device or "auto", **search)
    for file in files:
        words = transcribe(file)
        text = " ".join(word.word for word in words)
        record = {"file": str(file), "text": text, "words": [word._asdict() for word in words]}
        formats = {
            "text": [text if len(files) == 1 else f"{file}\t{text}"],
            "json": [json.dumps(record, ensure_ascii=False)],
            "ctm": ctm_lines(file.stem, words),
            "srt": srt_lines(words),
        }
        for line in formats[arguments.format]:
            print(line, flush=True)


def run_report(arguments: Namespace) -> None:
    path = arguments.out or arguments.work / REPORT_FILE
    write_report(arguments.work, path)
    print(path)

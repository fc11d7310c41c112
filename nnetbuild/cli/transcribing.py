"""The command `transcribe`."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import cast

from nnetbuild.arrays import Array
from nnetbuild.cli.arguments import given
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.audio_pipe import AudioPipe
from nnetbuild.data.corpus import Audio, read_corpus
from nnetbuild.data.shards.sets import is_shard_set
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.io.streams import open_file
from nnetbuild.io.timed_text import Word, ctm_lines, subtitle_lines
from nnetbuild.parallel.devices import use_threads
from nnetbuild.recognize.stream import Stream
from nnetbuild.recognize.transcription import Transcriber
from nnetbuild.search.settings import SearchSettings

_STANDARD_INPUT = Path("-")
_MANIFEST_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
_SUBTITLE_FORMATS = ("srt", "vtt")


def run_transcribe(arguments: Namespace) -> None:
    """Print the words of each recording as soon as they are known."""
    paths: list[Path] = arguments.audio
    _check_options(arguments)
    if not any(path == _STANDARD_INPUT or is_shard_set(path) or path.exists() for path in paths):
        raise InputError("there is no such file", paths[0])
    use_threads(arguments.threads)
    device = "cpu" if arguments.stream else arguments.device or "auto"
    transcriber = Transcriber(
        arguments.work, device=device, grammar=arguments.grammar, **given(arguments, SearchSettings)
    )
    if arguments.stream:
        _print(_lines_of_file(paths[0], _streamed(transcriber, arguments), arguments))
        return

    failures = _Failures(is_one_of_several=len(paths) > 1 or _is_corpus(paths[0]))
    for path in paths:
        with failures.noted(path):
            if _is_corpus(path):
                _transcribe_corpus(transcriber, path, arguments, failures)
            else:
                source = Path("/dev/stdin") if path == _STANDARD_INPUT else path
                audio = Audio(source, channel=arguments.channel)
                words = transcriber.words_in(audio, AudioReader())
                _print(_lines_of_file(path, [words], arguments))
    failures.report()


class _Failures:
    """Lets the other recordings be done when one of several cannot be."""

    def __init__(self, *, is_one_of_several: bool) -> None:
        self._goes_on = is_one_of_several
        self._names: list[str] = []

    @contextmanager
    def noted(self, name: object) -> Iterator[None]:
        """Print a mistake in the input that is raised within, and go on."""
        try:
            yield
        except InputError as error:
            if not self._goes_on:
                raise
            print(error, file=sys.stderr)
            self._names.append(str(name))

    def report(self) -> None:
        """Raise an InputError if there was any."""
        if self._names:
            raise InputError(f"not transcribed: {some_of(self._names)}", "nnetbuild transcribe")


def _check_options(arguments: Namespace) -> None:
    paths = arguments.audio
    is_one_recording = len(paths) == 1 and not _is_corpus(paths[0])
    if arguments.format in _SUBTITLE_FORMATS and not is_one_recording:
        raise InputError("subtitles are of one recording; give one file at a time")
    if not arguments.stream:
        if arguments.sample_rate:
            raise InputError("--sample-rate applies only with --stream; a file has its own")
        for flag in _endpoint_flags(arguments):
            raise InputError(f"{flag} applies only with --stream")
    elif not is_one_recording:
        raise InputError("--stream reads one pipe or file; give - for standard input")
    elif arguments.device not in (None, "auto", "cpu"):
        raise InputError("a stream runs on the CPU; leave out --device")


def _endpoint_flags(arguments: Namespace) -> dict[str, str]:
    return {
        f"--{name.replace('_', '-')}": value
        for name, value in vars(arguments).items()
        if name.startswith("endpoint.") and value is not None
    }


def _is_corpus(path: Path) -> bool:
    is_manifest = path.name.lower().removesuffix(".gz").endswith(_MANIFEST_SUFFIXES)
    return is_manifest or is_shard_set(path) or path.is_dir()


def _transcribe_corpus(
    transcriber: Transcriber, path: Path, arguments: Namespace, failures: _Failures
) -> None:
    corpus = read_corpus(
        path, prefer_audio=True, allow_pipes=arguments.allow_pipes, channel=arguments.channel
    )
    reader = AudioReader()
    for utterance in corpus.utterances:
        if utterance.audio is None:
            raise InputError("there are only features here, which `decode` takes", path)
        with failures.noted(utterance.id), located(utterance.place, utterance.subject):
            words = transcriber.words_in(utterance.audio, reader)
            if arguments.format == "ctm":
                _print(ctm_lines(utterance.id, words))
            elif arguments.format == "json":
                _print([_json_line({"id": utterance.id}, words)])
            else:
                _print([f"{utterance.id} {_text_of(words)}".rstrip()])


def _streamed(transcriber: Transcriber, arguments: Namespace) -> Iterator[list[Word]]:
    """Yield the words of each utterance in a pipe, as it ends."""
    [path] = arguments.audio
    endpoint = _endpoint_flags(arguments)
    rate = arguments.sample_rate or transcriber.sample_rate
    stream = transcriber.stream(rate, endpoint=endpoint)  # Any refusal comes before the wait.
    is_stdin = path == _STANDARD_INPUT
    with (
        nullcontext(sys.stdin.buffer) if is_stdin else open_file(path) as file,
        located("standard input" if is_stdin else path),
    ):
        pipe = AudioPipe(cast(io.BufferedIOBase, file), rate)
        if pipe.rate != rate:
            if arguments.sample_rate:
                raise InputError(f"its header says {pipe.rate} Hz; leave out --sample-rate")
            stream = transcriber.stream(pipe.rate, endpoint=endpoint)
        channel = transcriber.channel if arguments.channel is None else arguments.channel
        yield from _utterances_in(pipe.blocks(channel), stream)


def _utterances_in(blocks: Iterator[Array], stream: Stream) -> Iterator[list[Word]]:
    while True:
        try:
            samples = next(blocks)
        except StopIteration:
            break
        except (KeyboardInterrupt, InputError):
            yield from stream.last_utterances()  # What has been heard is not lost.
            raise
        yield from stream.utterances_after(samples)
    yield from stream.last_utterances()


def _lines_of_file(
    path: Path, utterances: Iterable[Sequence[Word]], arguments: Namespace
) -> Iterable[str]:
    if arguments.format in _SUBTITLE_FORMATS:
        return subtitle_lines(utterances, is_vtt=arguments.format == "vtt")
    if arguments.format == "ctm":
        name = "stdin" if path == _STANDARD_INPUT else path.stem
        return chain.from_iterable(ctm_lines(name, words) for words in utterances)
    if arguments.format == "json":
        return (_json_line({"file": str(path)}, words) for words in utterances)
    label = f"{path}\t" if len(arguments.audio) > 1 else ""
    return (label + _text_of(words) for words in utterances)


def _json_line(source: dict[str, str], words: Sequence[Word]) -> str:
    record = {**source, "text": _text_of(words), "words": [word._asdict() for word in words]}
    return json.dumps(record, ensure_ascii=False)


def _text_of(words: Sequence[Word]) -> str:
    return " ".join(word.word for word in words)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)

"""LibriSpeech, or a part of it such as train-clean-5, as it is unpacked."""

from collections.abc import Iterator
from pathlib import Path

from nnetbuild.data.formats.base import CorpusFormat
from nnetbuild.data.formats.kaldi_directory import has_tables
from nnetbuild.data.utterances import Audio, Utterance
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.text import read_keyed, words_of

# Transcripts are in a chapter's folder, in a reader's, in a part's. `**` would not follow links.
_DEPTHS = range(5)


class LibriSpeechFormat(CorpusFormat):
    """Reads each chapter's transcripts, which name the FLAC files beside them."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        return path.is_dir() and not has_tables(path) and any(_transcripts_in(path))

    def utterances(self, path: Path) -> Iterator[Utterance]:
        seen: dict[str, Utterance] = {}
        for transcripts in sorted(_transcripts_in(path.absolute())):
            chapter = transcripts.parent
            for place, key, text in read_keyed(transcripts):
                if key in seen:
                    raise InputError(f"{quoted(key)} is repeated from {seen[key].place}", place)
                seen[key] = Utterance(
                    id=key,
                    speaker=chapter.parent.name,
                    place=place,
                    words=tuple(words_of(text)),
                    audio=Audio(chapter / f"{key}.flac"),
                )
        return iter(seen.values())


def _transcripts_in(folder: Path) -> Iterator[Path]:
    for depth in _DEPTHS:
        yield from folder.glob("*/" * depth + "*.trans.txt")

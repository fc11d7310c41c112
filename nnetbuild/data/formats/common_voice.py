"""A table of Common Voice, such as train.tsv, beside the folder clips/."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnetbuild.data.formats.spreadsheet import SpreadsheetFormat
from nnetbuild.io.streams import open_file
from nnetbuild.io.text import Place

_CLIPS = "clips"
_HEADER = b"client_id\tpath\t"
_IN_QUOTES = re.compile(r'"((?:[^"]|"")*)"')


class CommonVoiceFormat(SpreadsheetFormat):
    """Reads a table whose quotation marks belong to its sentences, and need not be in pairs."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        if not (SpreadsheetFormat.recognizes(path) and path.is_file()):
            return False
        with open_file(path) as file:
            return file.readline().startswith(_HEADER) or (path.parent / _CLIPS).is_dir()

    def roots(self, path: Path) -> list[Path]:
        return [path.absolute().parent / _CLIPS, *super().roots(path)]

    def records(
        self, lines: Sequence[str], delimiter: str, header: Place
    ) -> Iterator[tuple[int, list[str]]]:
        if delimiter != "\t":
            return super().records(lines, delimiter, header)
        return enumerate((_cells_of(line) for line in lines), header.line + 1)


def _cells_of(line: str) -> list[str]:
    """Return a line's cells, without the quotes that a spreadsheet adds in saving it again."""
    cells = line.split("\t")
    matches = [_IN_QUOTES.fullmatch(cell) for cell in cells]
    quotes_all = sum(map(bool, matches)) > 1
    return [
        match[1].replace('""', '"') if match and (quotes_all or {*match[1]} & {*'",'}) else cell
        for cell, match in zip(cells, matches, strict=True)
    ]

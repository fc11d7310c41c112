"""A table with a header, as a spreadsheet saves it: CSV with commas or semicolons, or TSV."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nnetbuild.data.formats.listing import ListingFormat, Row, parse_seconds
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.documents import read_document
from nnetbuild.io.keys import composed
from nnetbuild.io.text import Place

# The headings that each column may have, the likeliest first, without case, spaces or underscores.
_HEADINGS = {
    "audio": "audiofilepath audiopath audiofile audio wavfilename wavpath wavfile wav filepath "
    "path filename file recording clip",
    "text": "text transcript transcription sentence words wrd",
    "id": "id utteranceid uttid",
    "speaker": "speaker speakerid speakername spkid spk clientid",
    "start": "offset start starttime begin",
    "end": "end endtime stop",
    "duration": "duration",
}
_DELIMITERS = "\t;,|"
_MOST_TITLE_LINES = 20

Columns = dict[str, int]  # The position of each column that the table has.


class SpreadsheetFormat(ListingFormat):
    """Reads the columns whose headings it knows. Lines above the header are a title."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        name = path.name.lower().removesuffix(".gz")
        return name.endswith((".csv", ".tsv")) and path.exists() and not path.is_dir()

    def rows(self, path: Path) -> Iterator[Row]:
        lines = read_document(path)
        first, delimiter, header = _find_header(lines, path)
        columns = _columns_of(header)
        for number, cells in self.records(lines[first:], delimiter, Place(str(path), first)):
            place = Place(str(path), number)
            if any(map(str.strip, cells)) and _squeezed(cells) != _squeezed(header):
                with located(place):
                    row = _row_of(_named(cells, columns, len(header)), place)
                yield row

    def records(
        self, lines: Sequence[str], delimiter: str, header: Place
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each record in the lines under a header."""
        ended = (f"{line}\n" for line in lines)
        reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header.line + 1
        try:
            for cells in reader:
                yield number, cells
                number = header.line + reader.line_num + 1
        except csv.Error as error:
            problem = f'{error}; a cell that has a " goes in quotes, with "" for each of its own'
            raise InputError(problem, Place(header.path, number)) from None


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its cells."""
    found = []
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = line.split(delimiter)
            if "audio" in (columns := _columns_of(cells)):
                found.append((-len(columns), number, delimiter, cells))
    if not found:
        problem = "the table needs a header that names its columns, such as 'audio' and 'text'"
        raise InputError(problem, Place(str(path), 1))
    _, number, delimiter, _ = min(found)
    return number, delimiter, next(csv.reader([lines[number - 1]], delimiter=delimiter))


def _squeezed(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"\(.*\)|[\W_]", "", cell).lower() for cell in cells]


def _columns_of(header: Sequence[str]) -> Columns:
    headings = _squeezed(header)
    columns = {}
    for name, choices in _HEADINGS.items():
        if heading := next((choice for choice in choices.split() if choice in headings), None):
            columns[name] = headings.index(heading)
    return columns


def _named(cells: Sequence[str], columns: Columns, width: int) -> dict[str, str]:
    """Return the cells by the names of their columns. Those that are left off are empty."""
    if surplus := "".join(cells[width:]).strip():
        raise InputError(f"{quoted(surplus)} is under no heading; put its cell in quotes")
    return {name: "".join(cells[index : index + 1]).strip() for name, index in columns.items()}


def _row_of(cells: Mapping[str, str], place: Place) -> Row:
    if not cells["audio"]:
        raise InputError("this row names no audio file")
    start = end = None
    if cells.get("start") or cells.get("end"):
        start = parse_seconds(cells.get("start") or "0", "the start")
        if cells.get("end"):
            end = parse_seconds(cells["end"], "the end")
        elif cells.get("duration"):
            end = start + parse_seconds(cells["duration"], "the duration")
    file = Path(cells["audio"].replace("\\", "/"))
    text, key, speaker = (cells.get(name) or None for name in ("text", "id", "speaker"))
    return Row(place, file, text, key, speaker and composed(speaker), start, end)

"""A manifest: one JSON object on each line, as NeMo has them.

A line needs "audio_filepath", and may have "text", "id", "speaker", "offset" and "duration".
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnetbuild.data.formats.listing import ListingFormat, Row, parse_seconds
from nnetbuild.errors import InputError, located
from nnetbuild.io.text import Place, read_lines


class ManifestFormat(ListingFormat):
    """Reads manifests."""

    @staticmethod
    def recognizes(path: Path) -> bool:
        return path.exists() and not path.is_dir()  # It may be a pipe.

    def rows(self, path: Path) -> Iterator[Row]:
        for place, text in read_lines(path):
            if text.strip():
                with located(place):
                    row = _row_of(_parse_fields(text), place)
                yield row


def _parse_fields(text: str) -> dict[str, Any]:
    """Return the fields of a line, less those that are null."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"a manifest has one JSON object a line ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("audio_filepath"), str):
        raise InputError('each line needs "audio_filepath"')
    for name in ("id", "speaker", "text"):
        if isinstance(fields.get(name), list | dict | bool):
            raise InputError(f'"{name}" must be a string')
    return {name: value for name, value in fields.items() if value is not None}


def _row_of(fields: dict[str, Any], place: Place) -> Row:
    start = end = None
    if "offset" in fields:
        start = parse_seconds(str(fields["offset"]), "offset")
        if fields.get("duration"):
            end = start + parse_seconds(str(fields["duration"]), "duration")
    text, key, speaker = (
        str(fields[name]) if name in fields else None for name in ("text", "id", "speaker")
    )
    return Row(place, Path(fields["audio_filepath"]), text, key, speaker, start, end)

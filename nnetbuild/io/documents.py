"""Text that an office program or a subtitle editor saved, perhaps in Windows's Western encoding."""

import io
import logging
from pathlib import Path

import chardet

from nnetbuild.io.streams import open_file
from nnetbuild.io.text import decode_lines

log = logging.getLogger(__name__)

# Among more code pages than one, a detector guesses wrongly on a short transcript.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def read_document(path: Path) -> list[str]:
    """Return the lines of a file, without their endings."""
    with open_file(path) as file:
        content = file.read()
    guess = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    if guess["encoding"] == "Windows-1252" and not content.isascii():
        log.warning(
            "%s has text that is not UTF-8, and is read as Western European (Windows-1252); "
            "save any other as UTF-8",
            path.parent,
        )
        content = content.decode("cp1252", "surrogateescape").encode(errors="surrogateescape")
    return [line for _, line in decode_lines(io.BufferedReader(io.BytesIO(content)), str(path))]

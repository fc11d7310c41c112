"""Kaldi's `G.carpa`, which is used where it lies: workers share it, and read only what they need.

The file's tree is one array of 32-bit cells. A node has its log probability, its back-off weight
and its number of children, and then a word and a link for each child, sorted by word. An even link
is a leaf's log probability. An odd one is twice the distance to the child's node, plus one, or if
it is negative, an index into a table of nodes that are too far away for that.
"""

import math
import mmap
import struct
from bisect import bisect_left
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.kaldiio_bridge import BINARY_MARKER
from nnetbuild.io.reader import Reader
from nnetbuild.io.streams import open_file
from nnetbuild.lm.scorer import LEAF, ROOT, NgramModel

_BACKOFF = 1  # The cells of a node, after its log probability.
_NUM_CHILDREN = 2
_CHILDREN = 3
_LONG_INTEGER = struct.Struct("<bq")  # Its width in bytes, and its value.
_NO_UNKNOWN_WORD = -1


def is_const_arpa(path: Path) -> bool:
    """Say whether a language model is in Kaldi's binary form, and so is not ARPA text."""
    with open_file(path) as file:
        return file.read(len(BINARY_MARKER)) == BINARY_MARKER


class _Sections:
    """A cursor over a file in memory, which gives its arrays without copying them."""

    def __init__(self, path: Path) -> None:
        with open_file(path) as file:
            if path.suffix == ".gz":
                self._data = memoryview(file.read())
            else:
                self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self._position = 0
        self.reader = Reader(cast(BinaryIO, self), str(path))
        self.reader.start_object()

    def read1(self, size: int) -> bytes:
        """Serve the reader, as a file would."""
        piece = bytes(self._data[self._position : self._position + size])
        self._position += len(piece)
        return piece

    def array(self, name: str, item_bytes: int) -> memoryview:
        """Return the bytes of the array between the tags `<name>` and `</name>`."""
        reader = self.reader
        reader.expect(f"<{name}>")
        is_long = reader.peek(1) == bytes([_LONG_INTEGER.size - 1])
        count = reader.unpack(_LONG_INTEGER)[1] if is_long else reader.integer()
        first = reader.offset
        end = first + count * item_bytes
        if not first <= end <= len(self._data):
            raise reader.error(f"the file is truncated or damaged: <{name}> does not fit into it")
        self._position = end
        self.reader = Reader(cast(BinaryIO, self), reader.name, offset=end)
        self.reader.binary = True
        self.reader.expect(f"</{name}>")
        return self._data[first:end]


class ConstArpa(NgramModel):
    """The model in a `G.carpa`. Damage inside its tree is reported when a query meets it."""

    def __init__(self, path: Path) -> None:
        sections = _Sections(path)
        reader = sections.reader
        if not reader.peek(len(b"<ConstArpaLm>")).startswith(b"<ConstArpaLm>"):
            raise InputError("this is neither ARPA text nor a G.carpa of Kaldi 5", path)
        reader.expect("<ConstArpaLm>")
        reader.expect("<LmInfo>")
        start_word = reader.size()
        end_word = reader.size()
        unknown_word = reader.integer()
        self._facts = start_word, end_word, unknown_word, reader.size()  # The last is the order.
        reader.expect("</LmInfo>")
        super().__init__(
            start_word, end_word, None if unknown_word == _NO_UNKNOWN_WORD else unknown_word
        )

        self._path = path
        cells = sections.array("LmStates", 4)
        self._integers = cells.cast("i")
        self._reals = cells.cast("f")
        # These two hold the position of a node plus one, and 0 where there is none.
        self._unigrams = sections.array("LmUnigram", 8).cast("q")
        self._far_nodes = sections.array("LmOverflow", 8).cast("q")
        sections.reader.expect("</ConstArpaLm>")
        if not (self.has_word(start_word) and self.has_word(end_word)):
            raise InputError("the language model needs the unigrams <s> and </s>", path)

    def stored(self) -> tuple[tuple[int, ...], Array, Array, Array]:
        """Return what the file holds: its four facts, the cells, the unigrams and the far nodes."""
        arrays = self._integers, self._unigrams, self._far_nodes
        cells, unigrams, far_nodes = map(np.asarray, arrays)
        return self._facts, cells, unigrams, far_nodes

    def _child(self, node: int, word: int) -> tuple[float, int] | None:
        if node == ROOT:
            if not 0 <= word < len(self._unigrams) or not self._unigrams[word]:
                return None
            return self._ngram_at(self._unigrams[word] - 1)

        first = node + _CHILDREN
        words = self._integers[first : first + 2 * self._integers[node + _NUM_CHILDREN] : 2]
        position = bisect_left(words, word)
        if position == len(words) or words[position] != word:
            return None
        link_cell = first + 2 * position + 1
        link = self._integers[link_cell]
        if link % 2 == 0:
            return self._real_at(link_cell), LEAF
        if link > 1:
            return self._ngram_at(node + link // 2)
        far_index = abs(link) // 2
        if far_index >= len(self._far_nodes):
            raise self._damaged()
        return self._ngram_at(self._far_nodes[far_index] - 1)

    def _backoff(self, node: int) -> float:
        return self._real_at(node + _BACKOFF)

    def _has_children(self, node: int) -> bool:
        return self._integers[node + _NUM_CHILDREN] > 0

    def _ngram_at(self, node: int) -> tuple[float, int]:
        """Return a node with its log probability, having checked that all of it is in the file."""
        room = len(self._integers) - node - _CHILDREN
        if node < 0 or room < 0 or not 0 <= 2 * self._integers[node + _NUM_CHILDREN] <= room:
            raise self._damaged()
        return self._real_at(node), node

    def _real_at(self, cell: int) -> float:
        value = self._reals[cell]
        if not value < math.inf:  # Put this way round, it also catches NaN.
            raise self._damaged()
        return value

    def _damaged(self) -> InputError:
        return InputError("the language model is damaged: make it again", self._path)

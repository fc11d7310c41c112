"""The code for out = addend + left @ right, with AVX2 and AVX-512 in mind.

The method is that of Goto and van de Geijn (2008): a tile of `out` stays in registers, while a
block of `right`, packed into panels one tile wide, stays in the second-level cache. Unlike a BLAS,
it reads `left` where it lies, and fetches ahead what it will read next. A network's matrices are
narrow and seldom in the cache, so packing `left` would cost a third of the time.

`left` is (rows, depth), `right` is (depth, columns), and a level is an index along the depth.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from nnetbuild.native.assembler import LANES, Assembler, Number, Vector

# A tile's sums take 12 of AVX2's 16 vector registers.
_TILE_HEIGHT = 6
_TILE_WIDTH = 2 * LANES
_VECTOR_PLACES = [(row, column) for row in range(_TILE_HEIGHT) for column in (0, LANES)]

_PACKED_FLOATS = 80 * 1024  # The most that a block of `right` holds.
_LARGEST_DEPTH = 384  # Of a block.
_LARGEST_TRANSPOSED_DEPTH = 64  # So that the next block fits into the cache beside it.
_CACHE_LINE = 16  # Floats.
_UNROLLED_LEVELS = 4
_COLUMNS_PACKED_AT_ONCE = 4  # Where they are copied a float at a time.

Size = TypeVar("Size", int, Number)


class KernelSizes(NamedTuple, Generic[Size]):
    """The kernel's integer arguments, in their order. Strides count floats."""

    left_row_stride: Size
    left_column_stride: Size  # This or the row stride is 1.
    right_row_stride: Size
    right_column_stride: Size
    addend_row_stride: Size  # 0 to add the same row to all.
    out_row_stride: Size
    rows: Size
    depth: Size
    columns: Size
    block_depth: Size  # This and the next are from `block_shape`.
    block_width: Size


def block_shape(depth: int, columns: int, *, left_is_transposed: bool) -> tuple[int, int]:
    """Return the depth and the width of the blocks that `right` should be cut into."""
    largest_depth = _LARGEST_TRANSPOSED_DEPTH if left_is_transposed else _LARGEST_DEPTH
    block_depth = _even_share(depth, largest_depth)
    most_panels = _PACKED_FLOATS // (block_depth * _TILE_WIDTH)
    panels = _even_share(math.ceil(columns / _TILE_WIDTH), most_panels)
    return block_depth, panels * _TILE_WIDTH


def _even_share(total: int, most: int) -> int:
    """Return the size that cuts `total` most evenly into the fewest parts of at most `most`."""
    parts = math.ceil(total / most)
    return math.ceil(total / parts)


def compile_product_kernel() -> Callable[..., None]:
    """Return a function of the addresses of left, right, addend and out, and then `KernelSizes`."""
    code = Assembler(addresses=4, integers=len(KernelSizes._fields))
    left_start, right_start, addend_start, out_start, *integers = code.arguments
    sizes: KernelSizes[Number] = KernelSizes(*integers)
    left = _Matrix(left_start, sizes.left_row_stride, sizes.left_column_stride)
    right = _Matrix(right_start, sizes.right_row_stride, sizes.right_column_stride)
    addend = _Matrix(addend_start, sizes.addend_row_stride, code.number(1))
    out = _Matrix(out_start, sizes.out_row_stride, code.number(1))

    packed = code.scratch(_PACKED_FLOATS)
    tile = code.scratch(_TILE_HEIGHT * _TILE_WIDTH)
    strip = code.scratch(_LARGEST_DEPTH * LANES)
    for level in code.range(0, sizes.depth, sizes.block_depth):
        is_first = level < 1  # Later blocks add to what the earlier ones left in `out`.
        so_far = out._replace(
            start=is_first.choose(addend.start, out.start),
            row_stride=is_first.choose(addend.row_stride, out.row_stride),
        )
        for column in code.range(0, sizes.columns, sizes.block_width):
            depth = sizes.block_depth.at_most(sizes.depth - level)
            width = sizes.block_width.at_most(sizes.columns - column)
            block = _Block(code, packed, strip, right.corner(level, column), depth, width)
            block.pack()
            target = _Target(
                code, tile, so_far.corner(0, column), out.corner(0, column), sizes.rows, width
            )
            block.multiply(left.corner(0, level), target)
    return code.compile()


class _Matrix(NamedTuple):
    """Where the values of a matrix lie."""

    start: Number
    row_stride: Number
    column_stride: Number

    def at(self, row: Number | int, column: Number | int) -> Number:
        """Return the address of one value."""
        return self.start + self.row_stride * row + self.column_stride * column

    def corner(self, row: Number | int, column: Number | int) -> "_Matrix":
        """Return the part of the matrix that starts at this row and column."""
        return self._replace(start=self.at(row, column))


class _Target(NamedTuple):
    """The columns of `out` that one block of `right` gives, and what is to be added to them."""

    code: Assembler
    tile: Number  # Room for one.
    addend: _Matrix
    out: _Matrix
    rows: Number
    columns: Number

    def store_tile(self, sums: list[Vector], row: Number, column: Number) -> None:
        """Write the addend plus a tile's sums, as far as the tile lies within `out`."""
        code = self.code
        height = self.rows - row
        width = self.columns - column
        addend = self.addend.corner(row, column)
        out = self.out.corner(row, column)
        is_cut = (height < _TILE_HEIGHT) | (width < _TILE_WIDTH)
        with code.branches(is_cut) as (if_cut, if_whole):
            with if_cut:
                self._store_cut_tile(sums, addend, out, height, width)
            with if_whole:
                for value, (y, x) in zip(sums, _VECTOR_PLACES, strict=True):
                    code.store(code.add(value, code.load(addend.at(y, x))), out.at(y, x))

    def _store_cut_tile(
        self, sums: list[Vector], addend: _Matrix, out: _Matrix, height: Number, width: Number
    ) -> None:
        """Put the sums in memory, where a loop can index them, and copy those that are wanted."""
        code = self.code
        for index, value in enumerate(sums):
            code.store(value, self.tile + index * LANES)
        width = width.at_most(_TILE_WIDTH)
        vector_width = _round_down(width, LANES)
        for y in code.range(0, height.at_most(_TILE_HEIGHT), 1):
            for x in code.range(0, vector_width, LANES):
                value = code.load(self.tile + y * _TILE_WIDTH + x)
                code.store(code.add(value, code.load(addend.at(y, x))), out.at(y, x))
            for x in code.range(vector_width, width, 1):
                value = code.load_scalar(self.tile + y * _TILE_WIDTH + x)
                code.store(code.add(value, code.load_scalar(addend.at(y, x))), out.at(y, x))


class _Run(NamedTuple):
    """The next block of a matrix, as one run of memory of which each tile prefetches a share."""

    start: Number  # Of the present block.
    level_stride: Number
    share: Number  # Floats.


class _Block(NamedTuple):
    """Part of `right`. Its panel from column c is at `packed + c * depth`, row after row."""

    code: Assembler
    packed: Number
    strip: Number  # Room for a tile's rows of a transposed `left`.
    source: _Matrix
    depth: Number
    width: Number

    def pack(self) -> None:
        """Copy the block into panels: by vectors as far as that can be done, then by floats."""
        code = self.code
        source = self.source
        has_dense_rows = source.column_stride < 2
        vector_width = has_dense_rows.choose(_round_down(self.width, _TILE_WIDTH), 0)
        for level in code.range(0, self.depth, 1):
            for column in code.range(0, vector_width, _TILE_WIDTH):
                for lane in (0, LANES):
                    values = code.load(source.at(level, 0) + column + lane)
                    code.store(values, self._panel_row(column, level) + lane)

        # Past the edge, the last column is repeated. Those sums are never stored.
        padded_width = _divide_up(self.width, _TILE_WIDTH) * _TILE_WIDTH
        for column in code.range(vector_width, padded_width, _COLUMNS_PACKED_AT_ONCE):
            source_columns = [
                source.corner(0, (column + lane).at_most(self.width - 1))
                for lane in range(_COLUMNS_PACKED_AT_ONCE)
            ]
            panel_column = _round_down(column, _TILE_WIDTH)
            for level in code.range(0, self.depth, 1):
                place = self._panel_row(panel_column, level) + (column - panel_column)
                for lane, source_column in enumerate(source_columns):
                    code.store(code.load_scalar(source_column.at(level, 0)), place + lane)

    def multiply(self, left: _Matrix, target: _Target) -> None:
        """Add `left` times the packed block to the target, a row of tiles at a time.

        Each tile fetches its share of what is to come, so that memory is never swamped.
        """
        code = self.code
        rows = target.rows
        panels = _divide_up(self.width, _TILE_WIDTH)
        tile_rows = _divide_up(rows, _TILE_HEIGHT)
        has_dense_rows = left.column_stride < 2  # Or else `left` is transposed.
        runs = [
            self._run(left.start, left.column_stride, tile_rows, panels),
            self._run(self.source.start, self.source.row_stride, tile_rows, panels),
        ]
        for tile_row in code.range(0, tile_rows, 1):
            row = tile_row * _TILE_HEIGHT
            # Dense rows are read where they lie, and others from the strip.
            self._copy_strip(left.corner(row, 0), has_dense_rows.choose(code.number(0), rows - row))
            row_starts = [
                has_dense_rows.choose(left.at((row + y).at_most(rows - 1), 0), self.strip + y)
                for y in range(_TILE_HEIGHT)
            ]
            for panel in code.range(0, panels, 1):
                column = panel * _TILE_WIDTH
                tile_number = tile_row * panels + panel
                with code.branches(has_dense_rows) as (if_dense, if_transposed):
                    with if_dense:
                        self._prefetch_next_rows(left, row_starts, panel, panels)
                        for y in range(_TILE_HEIGHT, 2 * _TILE_HEIGHT):
                            code.prefetch(target.out.at(row + y, column))
                    with if_transposed:  # A weight's gradient: both next blocks are long runs.
                        self._prefetch_runs(runs, tile_number)
                level_stride = has_dense_rows.choose(left.column_stride, LANES)
                target.store_tile(self._tile_sums(row_starts, level_stride, column), row, column)

    def _panel_row(self, column: Number, level: Number) -> Number:
        """Return the address of one level of the panel that starts at `column`."""
        return self.packed + column * self.depth + level * _TILE_WIDTH

    def _run(self, start: Number, level_stride: Number, tile_rows: Number, panels: Number) -> _Run:
        lines_per_tile = self.depth * level_stride // (tile_rows * panels * _CACHE_LINE) + 1
        return _Run(start, level_stride, share=lines_per_tile * _CACHE_LINE)

    def _prefetch_runs(self, runs: list[_Run], tile_number: Number) -> None:
        for start, level_stride, share in runs:
            offsets = self.code.range(tile_number * share, (tile_number + 1) * share, _CACHE_LINE)
            for offset in offsets:
                self.code.prefetch(start + self.depth * level_stride + offset)

    def _prefetch_next_rows(
        self, left: _Matrix, row_starts: list[Number], panel: Number, panels: Number
    ) -> None:
        """Fetch this panel's share of the rows that the next row of tiles will read."""
        for level in self.code.range(panel * _CACHE_LINE, self.depth, panels * _CACHE_LINE):
            for start in row_starts:
                self.code.prefetch(start + left.row_stride * _TILE_HEIGHT + level)

    def _copy_strip(self, left: _Matrix, rows: Number) -> None:
        """Copy a tile's rows of a transposed `left`, which has `rows` left, to the strip.

        Columns that lie a power of two apart would all compete for one set of the cache.
        """
        code = self.code
        with code.branches(rows < LANES) as (if_few, if_many):
            with if_few:
                for row in code.range(0, rows.at_most(_TILE_HEIGHT), 1):
                    for level in code.range(0, self.depth, 1):
                        value = code.load_scalar(left.at(row, level))
                        code.store(value, self.strip + level * LANES + row)
            with if_many:
                for level in code.range(0, self.depth, 1):
                    code.store(code.load(left.at(0, level)), self.strip + level * LANES)

    def _tile_sums(
        self, row_starts: list[Number], level_stride: Number, column: Number
    ) -> list[Vector]:
        """Return a tile's rows times the panel at `column`, in the order of `_VECTOR_PLACES`."""
        code = self.code
        sums = [code.zeros] * len(_VECTOR_PLACES)

        def add_level(level: Number) -> None:
            panel_row = self._panel_row(column, level)
            offset = code.opaque(level * level_stride)
            halves = [code.load(panel_row), code.load(panel_row + LANES)]
            for row, start in enumerate(row_starts):
                value = code.broadcast(start + offset)
                for index, half in enumerate(halves, start=2 * row):
                    sums[index] = code.multiply_add(value, half, sums[index])

        def add_levels(start: Number | int, stop: Number, unrolled: int) -> None:
            for level in code.range(start, stop, unrolled, carried=sums):
                for ahead in range(unrolled):
                    add_level(level + ahead)

        unrolled_depth = _round_down(self.depth, _UNROLLED_LEVELS)
        add_levels(0, unrolled_depth, unrolled=_UNROLLED_LEVELS)
        add_levels(unrolled_depth, self.depth, unrolled=1)
        return sums


def _round_down(number: Number, multiple: int) -> Number:
    return number // multiple * multiple


def _divide_up(number: Number, divisor: int) -> Number:
    return (number + divisor - 1) // divisor

"""The code for out = addend + left @ right, with AVX2 and AVX-512 in mind.

The method is that of Goto and van de Geijn (2008): a tile of `out` stays in registers, while a
block of `right`, packed into panels one tile wide, stays in the second-level cache. Unlike a BLAS,
it reads `left` where it lies, and fetches ahead what it will read next. A network's matrices are
narrow and seldom in the cache, so packing `left` would cost a third of the time.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from nnetbuild.native.assembler import LANES, Assembler, Number, Vector

TILE_HEIGHT, TILE_WIDTH = 6, 2 * LANES  # Its sums take 12 of AVX2's 16 vector registers.
PACKED_FLOATS, LARGEST_DEPTH = 80 * 1024, 384
_LINE = 16  # Floats in a cache line.
_UNROLLED = 4
_VECTORS = [(row, lane) for row in range(TILE_HEIGHT) for lane in (0, LANES)]


class _Matrix(NamedTuple):
    start: Number
    row_stride: Number
    column_stride: Number

    def at(self, row: Number | int, column: Number | int) -> Number:
        return self.start + self.row_stride * row + self.column_stride * column

    def corner(self, row: Number | int, column: Number | int) -> "_Matrix":
        return self._replace(start=self.at(row, column))


@cache
def product_kernel() -> Callable[..., None]:
    """It takes the addresses of left, right, addend and out, and then these:

    - both strides of left, one of which is 1, and of right; the row strides of addend and of out;
    - rows, depth and columns: the sizes of the product;
    - the depth and the width of a block of `right`, within LARGEST_DEPTH and PACKED_FLOATS.
    """
    code = Assembler(addresses=4, integers=11)
    starts, strides = code.arguments[:4], code.arguments[4:10]
    left, right = _Matrix(starts[0], *strides[:2]), _Matrix(starts[1], *strides[2:4])
    addend, out = map(_Matrix, starts[2:], strides[4:], [code.number(1)] * 2)
    rows, depth, columns, block_depth, block_width = code.arguments[10:]
    packed, tile = code.scratch(PACKED_FLOATS), code.scratch(TILE_HEIGHT * TILE_WIDTH)
    strip = code.scratch(LARGEST_DEPTH * LANES)
    for level in code.range(0, depth, block_depth):
        start, stride = map((level < 1).choose, addend[:2], out[:2])
        so_far = out._replace(start=start, row_stride=stride)
        for column in code.range(0, columns, block_width):
            sizes = block_depth.at_most(depth - level), block_width.at_most(columns - column)
            block = _Block(code, packed, strip, right.corner(level, column), *sizes)
            block.pack()
            target = _Target(code, tile, so_far.corner(0, column), out.corner(0, column))
            block.multiply(left.corner(0, level), rows, target)
    return code.compile()


class _Target(NamedTuple):
    code: Assembler
    tile: Number  # Room for one.
    addend: _Matrix
    out: _Matrix

    def put(
        self, sums: list[Vector], row: Number, column: Number, limits: Sequence[Number]
    ) -> None:
        """`limits` are the rows and the columns that `out` has."""
        code, height, width = self.code, limits[0] - row, limits[1] - column
        addend, out = self.addend.corner(row, column), self.out.corner(row, column)
        is_cut = (height < TILE_HEIGHT) | (width < TILE_WIDTH)
        with code.branches(is_cut) as (if_cut, if_whole):
            with if_cut:
                for index, value in enumerate(sums):
                    code.store(value, self.tile + index * LANES)
                width = width.at_most(TILE_WIDTH)
                whole = width // LANES * LANES
                for y in code.range(0, height.at_most(TILE_HEIGHT), 1):
                    for x in code.range(0, whole, LANES):
                        value = code.load(self.tile + y * TILE_WIDTH + x)
                        code.store(code.add(value, code.load(addend.at(y, x))), out.at(y, x))
                    for x in code.range(whole, width, 1):
                        value = code.load_one(self.tile + y * TILE_WIDTH + x)
                        code.store(code.add(value, code.load_one(addend.at(y, x))), out.at(y, x))
            with if_whole:
                for value, place in zip(sums, _VECTORS, strict=True):
                    code.store(code.add(value, code.load(addend.at(*place))), out.at(*place))


class _Block(NamedTuple):
    """Part of `right`. Its panel from column c is at `packed + c * depth`, row after row."""

    code: Assembler
    packed: Number
    strip: Number  # Room for a tile's rows of a transposed `left`.
    source: _Matrix
    depth: Number
    width: Number

    def _panel(self, column: Number, level: Number) -> Number:
        return self.packed + column * self.depth + level * TILE_WIDTH

    def pack(self) -> None:
        code, source = self.code, self.source
        whole = (source.column_stride < 2).choose(self.width // TILE_WIDTH * TILE_WIDTH, 0)
        for level in code.range(0, self.depth, 1):
            for column in code.range(0, whole, TILE_WIDTH):
                for lane in (0, LANES):
                    values = code.load(source.at(level, 0) + column + lane)
                    code.store(values, self._panel(column, level) + lane)
        # Past the edge, the last column is repeated. Those sums are never stored.
        for column in code.range(
            whole, (self.width + TILE_WIDTH - 1) // TILE_WIDTH * TILE_WIDTH, 4
        ):
            starts = [source.corner(0, (column + n).at_most(self.width - 1)) for n in range(4)]
            first = column // TILE_WIDTH * TILE_WIDTH
            for level in code.range(0, self.depth, 1):
                place = self._panel(first, level) + (column - first)
                for lane, start in enumerate(starts):
                    code.store(code.load_one(start.at(level, 0)), place + lane)

    def multiply(self, left: _Matrix, rows: Number, target: _Target) -> None:
        """Each tile fetches its share of what is to come, so that memory is never swamped."""
        code, panels = self.code, (self.width + TILE_WIDTH - 1) // TILE_WIDTH
        steps, by_rows = (rows + TILE_HEIGHT - 1) // TILE_HEIGHT, left.column_stride < 2
        runs = [(left.start, left.column_stride), (self.source.start, self.source.row_stride)]
        shares = [(self.depth * step // (steps * panels * _LINE) + 1) * _LINE for _, step in runs]
        for step in code.range(0, steps, 1):
            row = step * TILE_HEIGHT
            self._copy_strip(left.corner(row, 0), by_rows.choose(code.number(0), rows - row))
            own = [
                by_rows.choose(left.at((row + n).at_most(rows - 1), 0), self.strip + n)
                for n in range(TILE_HEIGHT)
            ]
            for panel in code.range(0, panels, 1):
                column, tile = panel * TILE_WIDTH, step * panels + panel
                with code.branches(by_rows) as (if_by_rows, if_by_columns):
                    with if_by_rows:
                        for level in code.range(panel * _LINE, self.depth, panels * _LINE):
                            for address in own:
                                code.prefetch(address + left.row_stride * TILE_HEIGHT + level)
                        for n in range(TILE_HEIGHT, 2 * TILE_HEIGHT):
                            code.prefetch(target.out.at(row + n, column))
                    with if_by_columns:  # A weight's gradient: both next blocks are long runs.
                        for (start, stride), share in zip(runs, shares, strict=True):
                            for offset in code.range(tile * share, (tile + 1) * share, _LINE):
                                code.prefetch(start + self.depth * stride + offset)
                sums = self._sums(own, by_rows.choose(left.column_stride, LANES), column)
                target.put(sums, row, column, (rows, self.width))

    def _copy_strip(self, left: _Matrix, rows: Number) -> None:
        """Columns that lie a power of two apart would all compete for one set of the cache."""
        code = self.code
        with code.branches(rows < LANES) as (if_few, if_many):
            with if_few:
                for row in code.range(0, rows.at_most(TILE_HEIGHT), 1):
                    for level in code.range(0, self.depth, 1):
                        code.store(
                            code.load_one(left.at(row, level)), self.strip + level * LANES + row
                        )
            with if_many:
                for level in code.range(0, self.depth, 1):
                    code.store(code.load(left.at(0, level)), self.strip + level * LANES)

    def _sums(self, rows: list[Number], stride: Number, column: Number) -> list[Vector]:
        code = self.code
        sums, whole = [code.zeros] * len(_VECTORS), self.depth // _UNROLLED * _UNROLLED
        for start, stop, count in ((code.number(0), whole, _UNROLLED), (whole, self.depth, 1)):
            for first in code.range(start, stop, count, carried=sums):
                for level in (first + n for n in range(count)):
                    panel, offset = self._panel(column, level), code.opaque(level * stride)
                    weights = code.load(panel), code.load(panel + LANES)
                    for row, address in enumerate(rows):
                        value = code.broadcast(address + offset)
                        for index, weight in enumerate(weights, 2 * row):
                            sums[index] = code.multiply_add(value, weight, sums[index])
        return sums

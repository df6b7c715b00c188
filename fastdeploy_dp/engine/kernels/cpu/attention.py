"""Rope and paged attention.

The cache is [block, layer, keys or values, kv_head, BLOCK_SIZE * head_dim], so a block is one piece of
memory. Keys are [dim, token], which gives a block's scores as one vector with no sum across lanes; values
are [token, dim].
"""

import math
from dataclasses import dataclass

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.cpu.dsl import Code, Pointer, Value, Variable, floats
from fastdeploy_dp.engine.kernels.cpu.jit import Target
from fastdeploy_dp.engine.kernels.cpu.vector_math import exp, fold
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

# The softmax is brought up to date after each segment. Segments start at fixed positions, and one that
# lies in a query's future changes none of its bits, so a query's result does not depend on its tile.
_SEGMENT_BLOCKS = 16
_SEGMENT = _SEGMENT_BLOCKS * BLOCK_SIZE


@dataclass(frozen=True)
class Geometry:
    """Sizes in floats, and the shape of a tile: the queries that share each load of keys and values."""

    spec: ModelSpec
    target: Target

    @property
    def qkv_width(self) -> int:
        return (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_dim

    @property
    def head_size(self) -> int:
        return BLOCK_SIZE * self.spec.head_dim

    @property
    def values_offset(self) -> int:
        return self.spec.kv_heads * self.head_size

    @property
    def layer_size(self) -> int:
        return 2 * self.values_offset

    @property
    def block_size(self) -> int:
        return self.spec.layers * self.layer_size

    @property
    def score_vectors(self) -> int:
        """How many blocks' scores the registers hold."""
        return self.target.accumulators * self.target.lanes // BLOCK_SIZE

    @property
    def tile_heads(self) -> int:
        sharing = self.spec.heads // self.spec.kv_heads
        return max(heads for heads in range(1, 9) if sharing % heads == 0)

    @property
    def tile_tokens(self) -> int:
        return max(1, min(self.score_vectors, self.target.accumulators // 2) // self.tile_heads)


def store_code(geometry: Geometry) -> Code:
    """Rotates and scales the queries in place, and puts rotated keys and the values in their slots."""
    code = Code()
    spec, lanes = geometry.spec, geometry.target.lanes
    dim, half = spec.head_dim, spec.head_dim // 2
    qkv, rows, cache = code.pointer(), code.integer(), code.pointer()
    rotations, slots = code.pointer(), code.pointer("i64")
    row = code.task(rows)
    heads, rotation = qkv + row * geometry.qkv_width, rotations + row * dim
    with code.loop(spec.heads + spec.kv_heads) as index:
        head = heads + index * dim
        scale = code.value(dim**-0.5, floats(0)).where(index < spec.heads, 1)
        for offset, width in code.strips(half, lanes):
            cos, sin = rotation.load(offset, width), rotation.load(offset + half, width)
            low, high = head.load(offset, width), head.load(offset + half, width)
            head[offset] = (low * cos - high * sin) * scale
            head[offset + half] = (high * cos + low * sin) * scale
    block, token = cache + slots[row] // BLOCK_SIZE * geometry.block_size, slots[row] % BLOCK_SIZE
    with code.loop(spec.kv_heads) as index:
        key = heads + (index + spec.heads) * dim
        value = key + spec.kv_heads * dim
        stored = block + index * geometry.head_size
        with code.loop(dim) as d:
            stored[d * BLOCK_SIZE + token] = key[d]
        for offset, width in code.strips(dim, lanes):
            stored[token * dim + offset + geometry.values_offset] = value.load(offset, width)
    return code


def attention_code(geometry: Geometry) -> Code:
    """A task is one tile of tokens for one tile of heads.

    `tiles` holds four numbers for each: its first row, that row's position, where its sequence's block
    numbers begin in `tables`, and its tokens, which are 1 or `tile_tokens`.
    """
    code = Code()
    spec = geometry.spec
    qkv, y, _, cache = code.pointer(), code.pointer(), code.integer(), code.pointer()
    tiles, tables, tile_count = code.pointer("i64"), code.pointer("i64"), code.integer()
    task = code.task(tile_count * (spec.heads // geometry.tile_heads))
    # Tiles vary fastest, so one head's keys and values stay in the cache for a whole prompt.
    entry, head = tiles + task % tile_count * 4, task // tile_count * geometry.tile_heads
    row, position, table, tokens = (entry[field] for field in range(4))
    queries = qkv + row * geometry.qkv_width + head * spec.head_dim
    keys = cache + head // (spec.heads // spec.kv_heads) * geometry.head_size
    result = y + (row * spec.heads + head) * spec.head_dim
    for count in sorted({1, geometry.tile_tokens}):
        with code.when(tokens.equals(count)):
            _Tile(code, geometry, count, position, keys, tables + table).attend(queries, result)
    return code


class _Tile:
    """Writes the code for one size of tile. Its row r is token r // tile_heads, head r % tile_heads."""

    def __init__(
        self, code: Code, geometry: Geometry, tokens: int, position: Value, keys: Pointer, table: Pointer
    ) -> None:
        self._code, self._geometry = code, geometry
        self._position, self._keys, self._table = position, keys, table
        self._rows = tokens * geometry.tile_heads
        self._dim = geometry.spec.head_dim
        self._context = position + tokens
        self._blocks = (self._context + (BLOCK_SIZE - 1)) // BLOCK_SIZE
        self._scores = code.scratch(self._rows * _SEGMENT)
        self._peaks = code.scratch(self._rows)
        self._totals = code.scratch(self._rows * BLOCK_SIZE)
        self._mixed = code.scratch(self._rows * self._dim)

    def attend(self, queries: Pointer, result: Pointer) -> None:
        code, dim, heads = self._code, self._dim, self._geometry.tile_heads
        with code.loop(self._rows) as row:
            self._peaks[row] = code.value(-math.inf, floats(0))
            self._totals[row * BLOCK_SIZE] = code.zeros(BLOCK_SIZE)
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                self._mixed[row * dim + offset] = code.zeros(width)
        with code.loop(self._blocks, step=_SEGMENT_BLOCKS) as first:
            count = (self._blocks - first).at_most(_SEGMENT_BLOCKS)
            self._score(queries, first, count)
            self._soften(first, count)
            self._mix(first, count)
        with code.loop(self._rows) as row:
            total = fold(self._totals.load(row * BLOCK_SIZE, BLOCK_SIZE), Value.__add__)
            head = result + (row // heads * self._geometry.spec.heads + row % heads) * dim
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                head[offset] = self._mixed.load(row * dim + offset, width) / total

    def _block(self, index: Value) -> Pointer:
        """Past the end, the last block again: its scores are never used."""
        return self._keys + self._table[index.at_most(self._blocks - 1)] * self._geometry.block_size

    def _score(self, queries: Pointer, first: Value, count: Value) -> None:
        code, geometry = self._code, self._geometry
        together = max(n for n in (1, 2, 4) if n == 1 or n * self._rows <= geometry.score_vectors)
        with code.loop(count, step=together) as index:
            blocks = [self._block(first + index + n) for n in range(together)]
            upcoming = [self._block(first + index + together + n) for n in range(together)]
            sums = [[Variable(code.zeros(BLOCK_SIZE)) for _ in blocks] for _ in range(self._rows)]
            with code.loop(self._dim) as d:
                line = d * BLOCK_SIZE
                # Blocks lie far apart, so the processor cannot guess what comes next.
                for block, following in zip(blocks, upcoming, strict=True):
                    block.prefetch(line + geometry.values_offset)
                    following.prefetch(line)
                keys, column = [block.load(line, BLOCK_SIZE) for block in blocks], queries + d
                for row in range(self._rows):
                    token, head = divmod(row, geometry.tile_heads)
                    factor = code.value(column[token * geometry.qkv_width + head * self._dim], keys[0].type)
                    for total, key in zip(sums[row], keys, strict=True):
                        total.add_product(factor, key)
            for row in range(self._rows):
                for n, total in enumerate(sums[row]):
                    self._scores[index * BLOCK_SIZE + (row * _SEGMENT + n * BLOCK_SIZE)] = total.value

    def _soften(self, first: Value, count: Value) -> None:
        """Turns scores into weights relative to the highest so far, and rescales what came before."""
        code = self._code
        with code.loop(self._rows) as row:
            scores, mixed = self._scores + row * _SEGMENT, self._mixed + row * self._dim
            visible = self._position + row // self._geometry.tile_heads + 1 - first * BLOCK_SIZE
            before = self._peaks[row]
            peaks = Variable(code.value(before, floats(BLOCK_SIZE)))
            with code.loop(count * BLOCK_SIZE, step=BLOCK_SIZE) as offset:
                seen = code.ramp(BLOCK_SIZE) < (visible - offset).cast("trunc", "i32")
                scores[offset] = masked = scores.load(offset, BLOCK_SIZE).where(seen, -math.inf)
                peaks.value = peaks.value.at_least(masked)
            self._peaks[row] = peak = fold(peaks.value, Value.at_least)
            decay = exp(before - peak)
            totals = Variable(self._totals.load(row * BLOCK_SIZE, BLOCK_SIZE) * decay)
            with code.loop(count * BLOCK_SIZE, step=BLOCK_SIZE) as offset:
                scores[offset] = weights = exp(scores.load(offset, BLOCK_SIZE) - peak)
                totals.value += weights
            self._totals[row * BLOCK_SIZE] = totals.value
            for offset, width in code.strips(self._dim, self._geometry.target.lanes):
                mixed[offset] = mixed.load(offset, width) * decay

    def _mix(self, first: Value, count: Value) -> None:
        code, dim, target = self._code, self._dim, self._geometry.target
        together = max(n for n in (1, 2, 4, 8) if n == 1 or n * self._rows <= target.accumulators)
        for offset, width in code.strips(dim, together * target.lanes):
            mixed = self._mixed + offset
            sums = [Variable(mixed.load(row * dim, width)) for row in range(self._rows)]
            with code.loop(count) as index:
                values = self._block(first + index) + self._geometry.values_offset + offset
                # Slots past the context hold another sequence's values, and 0 times NaN is not 0.
                with code.loop((self._context - (first + index) * BLOCK_SIZE).at_most(BLOCK_SIZE)) as token:
                    value, weights = (
                        values.load(token * dim, width),
                        self._scores + index * BLOCK_SIZE + token,
                    )
                    for row, total in enumerate(sums):
                        total.add_product(weights[row * _SEGMENT], value)
            for row, total in enumerate(sums):
                mixed[row * dim] = total.value

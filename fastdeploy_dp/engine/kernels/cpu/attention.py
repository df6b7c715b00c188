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
from fastdeploy_dp.engine.kernels.cpu.lookahead import Lookahead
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
    def tile_heads(self) -> int:
        sharing = self.spec.heads // self.spec.kv_heads
        return max(heads for heads in range(1, 9) if sharing % heads == 0)

    @property
    def tile_tokens(self) -> int:
        vectors_per_row = max(2, BLOCK_SIZE // self.target.lanes)
        return max(1, self.target.accumulators // vectors_per_row // self.tile_heads)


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
    total = tile_count * (spec.heads // geometry.tile_heads)
    task = code.task(total)

    def look_up(task: Value) -> tuple[Value, Value, Value, _Past]:
        # Tiles vary fastest, so one head's keys and values stay in the cache for a whole prompt.
        entry, head = tiles + task % tile_count * 4, task // tile_count * geometry.tile_heads
        row, position, table, tokens = (entry[field] for field in range(4))
        keys = cache + head // (spec.heads // spec.kv_heads) * geometry.head_size
        return row, head, tokens, _Past(geometry, keys, tables + table, position + tokens)

    row, head, tokens, past = look_up(task)
    *_, upcoming = look_up((task + 1) % total)
    queries = qkv + row * geometry.qkv_width + head * spec.head_dim
    result = y + (row * spec.heads + head) * spec.head_dim
    for count in sorted({1, geometry.tile_tokens}):
        with code.when(tokens.equals(count)):
            _Tile(code, geometry, count, past).attend(queries, result, upcoming)
    return code


class _Past:
    """One head's keys and values for the first `context` tokens of a sequence."""

    def __init__(self, geometry: Geometry, keys: Pointer, table: Pointer, context: Value) -> None:
        self._geometry, self._keys, self._table = geometry, keys, table
        self.context = context
        self.blocks = (context + (BLOCK_SIZE - 1)) // BLOCK_SIZE

    def keys(self, index: Value) -> Pointer:
        """Past the end, the last block again: its scores are never used."""
        return self._keys + self._table[index.at_most(self.blocks - 1)] * self._geometry.block_size

    def values(self, index: Value) -> Pointer:
        return self.keys(index) + self._geometry.values_offset


class _Tile:
    """Writes the code for one size of tile. Its row r is token r // tile_heads, head r % tile_heads."""

    def __init__(self, code: Code, geometry: Geometry, tokens: int, past: _Past) -> None:
        self._code, self._geometry, self._past = code, geometry, past
        self._position = past.context - tokens
        # The tiles of a prompt find in the cache what the tile before has read.
        self._lookahead = Lookahead(code, _SEGMENT_BLOCKS, geometry.spec.head_dim) if tokens == 1 else None
        self._rows = tokens * geometry.tile_heads
        self._dim = geometry.spec.head_dim
        self._scores = code.scratch(self._rows * _SEGMENT)
        self._peaks = code.scratch(self._rows)
        self._totals = code.scratch(self._rows * BLOCK_SIZE)
        self._mixed = code.scratch(self._rows * self._dim)

    def attend(self, queries: Pointer, result: Pointer, upcoming: _Past) -> None:
        code, past, dim, heads = self._code, self._past, self._dim, self._geometry.tile_heads
        with code.loop(self._rows) as row:
            self._peaks[row] = code.value(-math.inf, floats(0))
            self._totals[row * BLOCK_SIZE] = code.zeros(BLOCK_SIZE)
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                self._mixed[row * dim + offset] = code.zeros(width)
        with code.loop(past.blocks, step=_SEGMENT_BLOCKS) as first:
            count, following = (past.blocks - first).at_most(_SEGMENT_BLOCKS), first + _SEGMENT_BLOCKS
            # Each phase fetches what the next will read, so that memory never rests.
            if self._lookahead:
                self._lookahead.aim(past.values, first)
            self._score(queries, first, count)
            self._soften(first, count)
            if self._lookahead:
                with code.when(following < past.blocks):
                    self._lookahead.aim(past.keys, following)
                with code.when(following > past.blocks - 1):
                    self._lookahead.aim(upcoming.keys, code.value(0, first.type))
            self._mix(first, count)
        with code.loop(self._rows) as row:
            total = fold(self._totals.load(row * BLOCK_SIZE, BLOCK_SIZE), Value.__add__)
            head = result + (row // heads * self._geometry.spec.heads + row % heads) * dim
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                head[offset] = self._mixed.load(row * dim + offset, width) / total

    def _side_by_side(self, floats_each: int, most: int) -> int:
        """How many operands of this size the registers hold, each with a sum for every row."""
        target = self._geometry.target
        room = target.accumulators * 4 // 3 - 1  # all registers but the one for a row's factor
        each = (self._rows + 1) * floats_each // target.lanes
        return max(n for n in (1, 2, 4, 8) if n == 1 or (n <= most and n * each <= room))

    def _score(self, queries: Pointer, first: Value, count: Value) -> None:
        code, geometry = self._code, self._geometry
        together = self._side_by_side(BLOCK_SIZE, most=4)
        with code.loop(count, step=together) as index:
            blocks = [self._past.keys(first + index + n) for n in range(together)]
            sums = [[Variable(code.zeros(BLOCK_SIZE)) for _ in blocks] for _ in range(self._rows)]
            with code.loop(self._dim) as d:
                line = d * BLOCK_SIZE
                if self._lookahead:
                    self._lookahead.fetch(together)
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
            partly_seen = visible.at_least(0) & -BLOCK_SIZE
            with code.loop(count * BLOCK_SIZE, start=partly_seen, step=BLOCK_SIZE) as offset:
                seen = code.ramp(BLOCK_SIZE) < (visible - offset).cast("trunc", "i32")
                scores[offset] = scores.load(offset, BLOCK_SIZE).where(seen, -math.inf)
            with code.loop(count * BLOCK_SIZE, step=BLOCK_SIZE) as offset:
                peaks.value = peaks.value.at_least(scores.load(offset, BLOCK_SIZE))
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
        code, past, dim, lanes = self._code, self._past, self._dim, self._geometry.target.lanes
        for offset, width in code.strips(dim, self._side_by_side(lanes, most=8) * lanes):
            mixed = self._mixed + offset
            sums = [Variable(mixed.load(row * dim, width)) for row in range(self._rows)]
            with code.loop(count) as index:
                values, weights = past.values(first + index) + offset, self._scores + index * BLOCK_SIZE
                # Slots past the context hold another sequence's values, and 0 times NaN is not 0.
                with code.loop((past.context - (first + index) * BLOCK_SIZE).at_most(BLOCK_SIZE)) as token:
                    if self._lookahead:
                        self._lookahead.fetch(-(-width // BLOCK_SIZE))
                    value, column = values.load(token * dim, width), weights + token
                    for row, total in enumerate(sums):
                        total.add_product(column[row * _SEGMENT], value)
            for row, total in enumerate(sums):
                mixed[row * dim] = total.value

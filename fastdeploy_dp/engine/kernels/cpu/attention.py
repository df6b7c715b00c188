"""Rope and paged attention.

The KV cache is [block, layer, keys or values, kv_head, BLOCK_SIZE * head_dim], so a block is contiguous.
A head's keys are [dim, token], so that a block's scores come out as one vector, with no sum across lanes.
Its values are [token, dim]. In bfloat16, a word holds what one instruction sums over: two dims of a key, or
the same dim of two tokens' values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.checkpoint.tensor_file import BFLOAT16
from fastdeploy_dp.engine.kernels.cpu.dsl import (
    INDEX,
    Code,
    Index,
    Pointer,
    Value,
    Variable,
    exp,
    floats,
    fold,
)
from fastdeploy_dp.engine.kernels.cpu.jit import CpuTarget
from fastdeploy_dp.engine.kernels.cpu.products import Products, store_bfloat16
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

# Attention uses an online softmax, which is updated after each segment of the context. Segments start at
# fixed positions, and a segment that is fully masked for a query leaves its sums unchanged. So a query's
# result does not depend on which other queries share its tile.
_SEGMENT_BLOCKS = 16
_SEGMENT = _SEGMENT_BLOCKS * BLOCK_SIZE
_LOWEST = -(2.0**127)  # the maximum before any score; with -inf, a masked first segment would give NaN
_LINE_FLOATS = 16  # in a cache line
# A core gets more memory bandwidth when it reads from several places at once.
_PREFETCH_STREAMS = 4


@dataclass(frozen=True)
class AttentionGeometry:
    """The KV cache's sizes, in words of 32 bits, and the shape of a tile.

    A tile is the queries, `tile_tokens` by `tile_heads`, that share each load of keys and values.
    """

    spec: ModelSpec
    target: CpuTarget
    bfloat16: bool = False

    @property
    def products(self) -> Products:
        return Products(self.target, BFLOAT16, 2) if self.bfloat16 else Products(self.target, np.dtype("f4"))

    @property
    def key_words(self) -> int:
        return self.spec.head_dim // self.products.group

    @property
    def qkv_width(self) -> int:
        return (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_dim

    @property
    def head_size(self) -> int:
        return BLOCK_SIZE * self.key_words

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
        heads_per_kv = self.spec.heads // self.spec.kv_heads
        return max(heads for heads in range(1, 9) if heads_per_kv % heads == 0)

    @property
    def tile_tokens(self) -> int:
        vectors_per_row = max(2, BLOCK_SIZE // self.target.lanes)
        return max(1, self.target.accumulators // vectors_per_row // self.tile_heads)


def store_code(geometry: AttentionGeometry, rope: int = 0) -> Code:
    """Rotates and scales the queries in place, and stores the rotated keys and the values in the cache."""
    code = Code()
    spec, lanes = geometry.spec, geometry.target.lanes
    dim, half = spec.head_dim, spec.head_dim // 2
    qkv, rows, cache = code.pointer(), code.integer(), code.pointer()
    rotations, slots = code.pointer(), code.pointer("i64")
    row = code.task(rows)
    heads, rotation = qkv + row * geometry.qkv_width, rotations + (row * len(spec.ropes) + rope) * dim
    with code.loop(spec.heads + spec.kv_heads) as index:
        head = heads + index * dim
        scale = code.value(spec.attention_scale, floats(0)).where(index < spec.heads, 1)
        for offset, width in code.strips(half, lanes):
            cos, sin = rotation.load(offset, width), rotation.load(offset + half, width)
            low, high = head.load(offset, width), head.load(offset + half, width)
            head[offset] = (low * cos - high * sin) * scale
            head[offset + half] = (high * cos + low * sin) * scale
    if geometry.bfloat16:
        with code.loop(geometry.qkv_width, step=dim) as start:
            for offset, width in code.strips(dim, lanes):
                store_bfloat16(geometry.target, heads + start, offset, heads.load(start + offset, width))
    block, token = cache + slots[row] // BLOCK_SIZE * geometry.block_size, slots[row] % BLOCK_SIZE
    with code.loop(spec.kv_heads) as index:
        key = heads + (index + spec.heads) * dim
        value = key + spec.kv_heads * dim
        stored = block + index * geometry.head_size
        values = stored + geometry.values_offset
        with code.loop(geometry.key_words) as d:
            stored[d * BLOCK_SIZE + token] = key[d]
        if geometry.bfloat16:
            with code.loop(dim) as d:
                (values + token // 2 * dim + d).of("i16")[token % 2] = value.of("i16")[d]
        else:
            for offset, width in code.strips(dim, lanes):
                values[token * dim + offset] = value.load(offset, width)
    return code


def attention_code(geometry: AttentionGeometry, window: int | None = None) -> Code:
    """Attention over the KV cache. A task is one entry of `tiles`, for `tile_heads` heads.

    An entry is four numbers: the tile's first row, that row's position in its sequence, the index in
    `tables` where the sequence's block numbers begin, and the number of tokens (1 or `tile_tokens`).
    """
    code = Code()
    spec = geometry.spec
    qkv, y, _, cache = code.pointer(), code.pointer(), code.integer(), code.pointer()
    tiles, tables, tile_count = code.pointer("i64"), code.pointer("i64"), code.integer()
    total = tile_count * (spec.heads // geometry.tile_heads)
    task = code.task(total)

    def look_up(task: Value) -> tuple[Value, Value, Value, _HeadContext]:
        # Consecutive tasks share a head, so its keys and values stay in the CPU's cache for a whole prompt.
        entry, head = tiles + task % tile_count * 4, task // tile_count * geometry.tile_heads
        row, position, table, tokens = (entry[field] for field in range(4))
        keys = cache + head // (spec.heads // spec.kv_heads) * geometry.head_size
        return row, head, tokens, _HeadContext(geometry, keys, tables + table, position + tokens)

    row, head, tokens, context = look_up(task)
    *_, upcoming = look_up((task + 1) % total)
    queries = qkv + row * geometry.qkv_width + head * spec.head_dim
    result = y + (row * spec.heads + head) * spec.head_dim
    for count in sorted({1, geometry.tile_tokens}):
        with code.when(tokens.equals(count)):
            _Tile(code, geometry, count, context, window).attend(queries, result, upcoming)
    return code


class _HeadContext:
    """One head's keys and values for the first `length` tokens of a sequence."""

    def __init__(self, geometry: AttentionGeometry, keys: Pointer, table: Pointer, length: Value) -> None:
        self._geometry, self._keys, self._table = geometry, keys, table
        self.length = length
        self.blocks = (length + (BLOCK_SIZE - 1)) // BLOCK_SIZE

    def keys(self, index: Value) -> Pointer:
        """The keys of block `index`. An index past the end gives the last block; its scores go unused."""
        return self._keys + self._table[index.at_most(self.blocks - 1)] * self._geometry.block_size

    def values(self, index: Value) -> Pointer:
        return self.keys(index) + self._geometry.values_offset


class _Prefetcher:
    """Prefetches KV blocks, which lie too far apart for the processor to predict.

    It works through `count` pieces of memory of `lines` cache lines each, a few lines per `fetch`.
    """

    def __init__(self, code: Code, count: int, lines: int) -> None:
        self._code, self._count, self._lines = code, count, lines
        self._pieces = code.scratch(2 * count).of("i64")
        self._fetched = Variable(code.value(0, INDEX))

    def start_at(self, piece: Callable[[Value], Pointer], first: Value) -> None:
        """Starts over with the pieces `piece(first)`, `piece(first + 1)` and so on."""
        with self._code.loop(self._count) as index:
            self._pieces[index] = piece(first + index).address()
        self._fetched.value = self._code.value(0, INDEX)

    def fetch(self, lines: int) -> None:
        for _ in range(lines):
            turn, stream = self._fetched.value // _PREFETCH_STREAMS, self._fetched.value % _PREFETCH_STREAMS
            piece = self._pieces[(turn // self._lines * _PREFETCH_STREAMS + stream) % self._count]
            piece.pointer().prefetch(turn % self._lines * _LINE_FLOATS)
            self._fetched.value += 1


class _Tile:
    """Generates the code for one size of tile. Its row r is token r // tile_heads, head r % tile_heads."""

    def __init__(
        self, code: Code, geometry: AttentionGeometry, tokens: int, context: _HeadContext, window: int | None
    ) -> None:
        self._code, self._geometry, self._context, self._window = code, geometry, context, window
        self._position = context.length - tokens
        # Only decoding prefetches a whole phase ahead. In a prompt, the previous tile has just read the same
        # blocks, so they are in an outer cache, and one block ahead is enough.
        self._prefetcher = _Prefetcher(code, _SEGMENT_BLOCKS, geometry.key_words) if tokens == 1 else None
        self._products = geometry.products
        self._rows = tokens * geometry.tile_heads
        self._dim = geometry.spec.head_dim
        self._scores = code.scratch(self._rows * _SEGMENT)
        self._maxima = code.scratch(self._rows)
        self._totals = code.scratch(self._rows * BLOCK_SIZE)
        self._value_sums = code.scratch(self._rows * self._dim)

    def attend(self, queries: Pointer, result: Pointer, upcoming: _HeadContext) -> None:
        code, context, dim, heads = self._code, self._context, self._dim, self._geometry.tile_heads
        with code.loop(self._rows) as row:
            self._maxima[row] = code.value(_LOWEST, floats(0))
            self._totals[row * BLOCK_SIZE] = code.zeros(BLOCK_SIZE)
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                self._value_sums[row * dim + offset] = code.zeros(width)
        oldest = (self._position + 1 - self._window).at_least(0) if self._window else 0
        with code.loop(
            context.blocks, start=oldest // _SEGMENT * _SEGMENT_BLOCKS, step=_SEGMENT_BLOCKS
        ) as first:
            count, following = (context.blocks - first).at_most(_SEGMENT_BLOCKS), first + _SEGMENT_BLOCKS
            # Each phase prefetches what the next one will read, which keeps the memory bus busy.
            if self._prefetcher:
                self._prefetcher.start_at(context.values, first)
            self._score(queries, first, count)
            self._update_softmax(first, count)
            if self._prefetcher:
                with code.when(following < context.blocks):
                    self._prefetcher.start_at(context.keys, following)
                with code.when(following > context.blocks - 1):
                    self._prefetcher.start_at(upcoming.keys, code.value(0, first.type))
            self._add_values(first, count)
        with code.loop(self._rows) as row:
            total = fold(self._totals.load(row * BLOCK_SIZE, BLOCK_SIZE), Value.__add__)
            head = result + (row // heads * self._geometry.spec.heads + row % heads) * dim
            for offset, width in code.strips(dim, self._geometry.target.lanes):
                head[offset] = self._value_sums.load(row * dim + offset, width) / total

    def _fit_in_registers(self, floats_each: int, most: int) -> int:
        """How many operands of `floats_each` fit in the registers, along with a sum per row for each."""
        target = self._geometry.target
        registers = target.accumulators * 4 // 3 - 1  # all registers but the one for a row's factor
        each = (self._rows + 1) * floats_each // target.lanes
        return max(n for n in (1, 2, 4, 8) if n == 1 or (n <= most and n * each <= registers))

    def _score(self, queries: Pointer, first: Value, count: Value) -> None:
        code, geometry = self._code, self._geometry
        together = self._fit_in_registers(BLOCK_SIZE, most=4)
        with code.loop(count, step=together) as index:
            blocks = [self._context.keys(first + index + n) for n in range(together)]
            following = self._context.keys(first + index + together)
            sums = [[Variable(code.zeros(BLOCK_SIZE)) for _ in blocks] for _ in range(self._rows)]
            with code.loop(geometry.key_words) as d:
                line = d * BLOCK_SIZE
                if self._prefetcher:
                    self._prefetcher.fetch(together)
                else:
                    following.prefetch(line)
                keys, column = [block.load(line, BLOCK_SIZE) for block in blocks], queries + d
                for row in range(self._rows):
                    token, head = divmod(row, geometry.tile_heads)
                    factor = code.value(column[token * geometry.qkv_width + head * self._dim], keys[0].type)
                    for total, key in zip(sums[row], keys, strict=True):
                        total.value = self._products.add(total.value, factor, key)
            for row in range(self._rows):
                for n, total in enumerate(sums[row]):
                    self._scores[index * BLOCK_SIZE + (row * _SEGMENT + n * BLOCK_SIZE)] = total.value

    def _update_softmax(self, first: Value, count: Value) -> None:
        """Turns a segment's scores into exp(score - running maximum), and rescales the earlier sums.

        Each stage is done for all rows before the next, so that one row's latency hides behind another's.
        """
        code, lanes = self._code, self._geometry.target.lanes
        maxima, decays = code.scratch(self._rows), code.scratch(self._rows)
        with code.loop(self._rows) as row:
            scores = self._scores + row * _SEGMENT
            self._mask(
                scores, self._position + row // self._geometry.tile_heads + 1 - first * BLOCK_SIZE, count
            )
            largest = Variable(code.value(self._maxima[row], floats(BLOCK_SIZE)))
            with code.loop(count * BLOCK_SIZE, step=BLOCK_SIZE) as offset:
                largest.value = largest.value.at_least(scores.load(offset, BLOCK_SIZE))
            maxima[row] = fold(largest.value, Value.at_least)
        for offset, width in code.strips(self._rows, lanes):
            decays[offset] = exp(self._maxima.load(offset, width) - maxima.load(offset, width))
            self._maxima[offset] = maxima.load(offset, width)
        with code.loop(self._rows) as row:
            scores, value_sums = self._scores + row * _SEGMENT, self._value_sums + row * self._dim
            maximum, decay = code.value(maxima[row], floats(BLOCK_SIZE)), decays[row]
            totals = Variable(self._totals.load(row * BLOCK_SIZE, BLOCK_SIZE) * decay)
            with code.loop(count * BLOCK_SIZE, step=BLOCK_SIZE) as offset:
                exponents = scores.load(offset, BLOCK_SIZE) - maximum
                if self._geometry.bfloat16:  # whose rounding is coarser than this short series
                    store_bfloat16(self._geometry.target, scores, offset, weights := exp(exponents, degree=3))
                else:
                    scores[offset] = weights = exp(exponents)
                totals.value += weights
            self._totals[row * BLOCK_SIZE] = totals.value
            for offset, width in code.strips(self._dim, lanes):
                value_sums[offset] = value_sums.load(offset, width) * decay

    def _mask(self, scores: Pointer, visible: Value, count: Value) -> None:
        """Hides the scores from number `visible` on, and those before the window."""
        code = self._code
        with code.loop(
            count * BLOCK_SIZE, start=visible.at_least(0) & -BLOCK_SIZE, step=BLOCK_SIZE
        ) as offset:
            seen = code.ramp(BLOCK_SIZE) < (visible - offset).cast("trunc", "i32")
            scores[offset] = scores.load(offset, BLOCK_SIZE).where(seen, -math.inf)
        if self._window:
            hidden = visible - self._window
            with code.loop(hidden.at_least(0).at_most(count * BLOCK_SIZE), step=BLOCK_SIZE) as offset:
                seen = code.ramp(BLOCK_SIZE) > (hidden - offset - 1).cast("trunc", "i32")
                scores[offset] = scores.load(offset, BLOCK_SIZE).where(seen, -math.inf)

    def _add_values(self, first: Value, count: Value) -> None:
        code, dim, lanes = self._code, self._dim, self._geometry.target.lanes
        for offset, width in code.strips(dim, self._fit_in_registers(lanes, most=8) * lanes):
            value_sums = self._value_sums + offset
            sums = [Variable(value_sums.load(row * dim, width)) for row in range(self._rows)]
            with code.loop(count) as index:
                weights = self._scores + index * (BLOCK_SIZE // self._products.group)
                self._add_block(sums, first + index, offset, width, weights)
            for row, total in enumerate(sums):
                value_sums[row * dim] = total.value

    def _add_block(
        self, sums: list[Variable], block: Value, offset: Value, width: int, weights: Pointer
    ) -> None:
        """Adds `width` features of each of a block's values, times its weights, to each row's sum."""
        code, context = self._code, self._context
        values, following = context.values(block) + offset, context.values(block + 1) + offset

        def add(word: Index, mask: int = -1) -> None:
            if self._prefetcher:
                self._prefetcher.fetch(-(-width // BLOCK_SIZE))
            else:
                following.prefetch(word * self._dim)
            value = (values.of("i32").load(word * self._dim, width) & mask).bits_as("float")
            column = weights + word
            for row, total in enumerate(sums):
                total.value = self._products.add(total.value, column[row * _SEGMENT], value)

        # Stop at the context's end: later slots hold stale values, and 0 times NaN is not 0.
        remaining, group = (context.length - block * BLOCK_SIZE).at_most(BLOCK_SIZE), self._products.group
        if not self._prefetcher:  # a prompt is limited by arithmetic, so its full blocks are unrolled
            with code.when(remaining.equals(BLOCK_SIZE)):
                for number in range(BLOCK_SIZE // group):
                    add(number)
            remaining %= BLOCK_SIZE
        with code.loop(remaining // group) as word:
            add(word)
        if group == 2:
            with code.when((remaining % 2).equals(1)):
                add(remaining // 2, mask=0xFFFF)

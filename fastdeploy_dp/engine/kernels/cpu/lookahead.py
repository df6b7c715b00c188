"""Prefetches KV blocks. They lie far apart, so the processor cannot guess what comes next."""

from collections.abc import Callable

from fastdeploy_dp.engine.kernels.cpu.dsl import INDEX, Code, Pointer, Value, Variable

_LINE_FLOATS = 16
# A core draws more from memory when it reads at several places at once.
_STREAMS = 4


class Lookahead:
    """Works through `count` pieces of memory, each of `lines` cache lines, a few lines at a time."""

    def __init__(self, code: Code, count: int, lines: int) -> None:
        self._code, self._count, self._lines = code, count, lines
        self._pieces = code.scratch(2 * count).of("i64")
        self._fetched = Variable(code.value(0, INDEX))

    def aim(self, piece: Callable[[Value], Pointer], first: Value) -> None:
        """Starts again, at the piece with the number `first`."""
        with self._code.loop(self._count) as index:
            self._pieces[index] = piece(first + index).address()
        self._fetched.value = self._code.value(0, INDEX)

    def fetch(self, lines: int) -> None:
        for _ in range(lines):
            turn, stream = self._fetched.value // _STREAMS, self._fetched.value % _STREAMS
            piece = self._pieces[(turn // self._lines * _STREAMS + stream) % self._count]
            piece.pointer().prefetch(turn % self._lines * _LINE_FLOATS)
            self._fetched.value += 1

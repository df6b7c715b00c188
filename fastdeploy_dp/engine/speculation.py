"""Guesses a sequence's next tokens from what followed the same tokens earlier in its context.

A step checks the guesses by computing them along with the latest token. Each token is still picked from its
own logits, by its seed and position, so guesses change only how soon the answer comes.
"""

from array import array

SHORTEST_MATCH, LONGEST_MATCH = 2, 24  # tokens
FIRST_GUESSES = 3
# A step with few rows waits for memory, so further ones cost little. Beyond this many, each costs in full.
CHEAP_ROWS = 8


class Guesser:
    """One sequence's. It guesses further while it is right, and wants a longer match after each miss."""

    def __init__(self) -> None:
        self._context = bytearray()  # the tokens, as `rfind` can search them
        self._match = SHORTEST_MATCH
        self._count = FIRST_GUESSES

    def guess(self, tokens: list[int], most: int) -> list[int]:
        context, size = self._context, array("I").itemsize
        context += array("I", tokens[len(context) // size :])
        for length in (LONGEST_MATCH, 8, self._match):
            if self._match <= length < len(tokens):
                found = context.rfind(context[-length * size :], 0, len(context) - size)
                if found >= 0 and not found % size:
                    return tokens[(start := found // size + length) : start + min(most, self._count)]
        return []

    def learn(self, guessed: int, right: int) -> None:
        self._count = max(self._count, 2 * right) if right == guessed else max(right, FIRST_GUESSES)
        self._match = max(self._match // 2, SHORTEST_MATCH) if right else min(self._match + 2, LONGEST_MATCH)

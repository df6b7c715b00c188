"""Keeps a conversation's room on its rank between two turns.

Agents send the next turn moments after an answer. If a waiting request took the room meanwhile, it would
evict the conversation from a full KV cache, and in the end every turn would be computed from its start.
So while most answers are followed by another turn, each leaves a hold, which only that turn can use.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

from fastdeploy_dp.gateway.dispatch.job import Hold, Job, RankLink
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.counters import Column

HOLD_SECONDS = 2.0  # most of an agent's turns follow within one second
MIN_BLOCKS = 16  # a shorter prompt is cheap to compute again
UNSTABLE_BLOCKS = 2  # at the end of a prompt; a chat template may write them differently in the next turn
MIN_RETURN_RATE = 0.5


class Conversations:
    def __init__(self) -> None:
        self._expected: dict[bytes, Hold] = {}  # by the marker of the turn that has ended, the oldest first
        self._holds: dict[Hold, None] = {}  # those that reserve tokens, the oldest first
        self._recent_prompts: deque[list[bytes]] = deque(maxlen=8)
        self._return_rate = 0.0

    @property
    def are_common(self) -> bool:
        return self._return_rate > MIN_RETURN_RATE

    def on_arrival(self, job: Job) -> None:
        if len(hashes := job.block_hashes()) < MIN_BLOCKS:
            return
        job.marker = hashes[-1 - UNSTABLE_BLOCKS]
        if marker := next(filter(self._expected.__contains__, reversed(hashes)), None):
            hold = self._expected.pop(marker)
            job.hold, job.shared_tokens = hold if hold.tokens else None, hold.shared_tokens
            self._note_outcome(has_returned=True)
        else:
            blocks = max((_common_blocks(hashes, other) for other in self._recent_prompts), default=0)
            job.shared_tokens = blocks * BLOCK_SIZE
            self._recent_prompts.append(hashes)

    def on_answered(self, job: Job, link: RankLink, now: float) -> None:
        if not job.marker or job.marker in self._expected:
            return
        hold = Hold(link, job.kv_tokens * self.are_common, job.share, job.shared_tokens, now + HOLD_SECONDS)
        self._expected[job.marker] = hold
        if hold.tokens:
            self._holds[hold] = None
            link.counters.add(Column.KV_TOKENS, hold.tokens)

    def expire(self, now: float) -> None:
        """A turn that has arrived keeps its hold for as long as it waits."""
        for marker in [marker for marker, hold in self._expected.items() if hold.until < now]:
            self.release(self._expected.pop(marker))
            self._note_outcome(has_returned=False)

    def release(self, hold: Hold) -> None:
        self._holds.pop(hold, None)
        hold.link.counters.add(Column.KV_TOKENS, -hold.tokens)
        hold.tokens = 0

    def release_oldest(self, may_go: Callable[[Hold], bool]) -> bool:
        """False if there is none."""
        if hold := next(filter(may_go, self._holds), None):
            self.release(hold)
        return hold is not None

    def _note_outcome(self, *, has_returned: bool) -> None:
        self._return_rate += (has_returned - self._return_rate) / 8


def _common_blocks(one: list[bytes], other: list[bytes]) -> int:
    """Each hash covers all blocks up to its own, so two lists that differ once differ from there on."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda index: one[index] != other[index])

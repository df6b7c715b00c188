"""Counts the moves of jobs from one rank to another, by strategy and outcome."""

from dataclasses import dataclass

from fastdeploy_dp.gateway.dispatch.counters import CounterRow
from fastdeploy_dp.ipc.counters import Column, MoveOutcome, move_column
from fastdeploy_dp.ipc.proxy import StrategyName


@dataclass(slots=True)
class Move:
    """A job's latest move. It is counted when the job ends or moves again, when its outcome is known."""

    strategy: StrategyName
    tokens_before: int

    def count(self, counters: CounterRow, output_tokens: int, ending: Column | None) -> None:
        outcome: MoveOutcome = "failed"
        if output_tokens > self.tokens_before or ending in (Column.ENDED_STOP, Column.ENDED_LENGTH):
            outcome = "succeeded"
        elif ending == Column.ENDED_ABORT:
            outcome = "cancelled"
        counters.add(move_column(self.strategy, outcome))

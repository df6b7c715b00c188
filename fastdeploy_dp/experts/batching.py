"""Computes this rank's experts for itself and for its callers, in one pass where they are at the same layer.

In a decoding step each expert gets few rows, and the time goes into reading its weights. Ranks at the
same layer can share that reading. So a rank that is just ahead of a caller gives it a moment to catch up,
for as long as one pass takes. If that fails, it does not wait for that caller again until its next call.
"""

import time
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from fastdeploy_dp.experts.payload import ComputeExperts, Floats, Request
from fastdeploy_dp.experts.server import ExpertServer, PendingCall

FEW_ROWS = 8  # per expert; with more, arithmetic takes the time, and sharing a pass saves nothing
MAX_PATIENCE = 0.05  # seconds; a caller whose call is held back meanwhile must not take us for frozen


class CallBatcher:
    """`layers` are those that have experts, and `held` is how many of a layer's experts the rank holds."""

    def __init__(
        self, server: ExpertServer, compute: ComputeExperts, layers: Sequence[int], held: int
    ) -> None:
        self._server, self._compute = server, compute
        self._positions = {layer: position for position, layer in enumerate(layers)}
        self._few_pairs = FEW_ROWS * held
        self._latest: dict[Hashable, int] = {}  # the position of each caller's latest small call
        self._patience = 0.0

    def serve(self) -> None:
        """Answers the calls that have arrived, without waiting for more."""
        self._answer(self._take_calls())

    def compute_own(self, layer: int, request: Request) -> Floats:
        """Other calls are answered first, so that their senders can go on meanwhile."""
        if not 0 < len(request.rows) <= self._few_pairs:
            self.serve()
            return self._compute(layer, *request) if len(request.rows) else request.x[:0]
        calls, began = self._gather(layer), time.monotonic()
        outputs = self._compute_with(layer, [request], calls)[0]
        self._patience = min(time.monotonic() - began, MAX_PATIENCE)
        return outputs

    def _gather(self, layer: int) -> list[PendingCall]:
        """The small calls for this layer. It answers all others."""
        gathered, deadline = [], time.monotonic() + self._patience
        while True:
            calls = self._take_calls()
            gathered += [call for call in calls if call.layer == layer and self._is_small(call)]
            self._answer([call for call in calls if call not in gathered])
            if not (behind := self._callers_behind(layer)):
                return gathered
            if not self._server.wait(deadline - time.monotonic()):
                for caller in behind:
                    del self._latest[caller]
                return gathered

    def _callers_behind(self, layer: int) -> list[Hashable]:
        """The layers form a ring, since one step follows another."""
        count, own = len(self._positions), self._positions[layer]
        return [caller for caller, theirs in self._latest.items() if 0 < (own - theirs) % count <= count / 2]

    def _is_small(self, call: PendingCall) -> bool:
        return len(call.request.rows) <= self._few_pairs

    def _take_calls(self) -> list[PendingCall]:
        calls = self._server.take_calls()
        for call in calls:
            if self._is_small(call) and call.layer in self._positions:
                self._latest[call.caller] = self._positions[call.layer]
            else:
                self._latest.pop(call.caller, None)
        return calls

    def _answer(self, calls: list[PendingCall]) -> None:
        for layer in dict.fromkeys(call.layer for call in calls):
            self._compute_with(layer, [], [call for call in calls if call.layer == layer])

    def _compute_with(self, layer: int, own: list[Request], calls: list[PendingCall]) -> list[Floats]:
        """Answers the calls, and returns the outputs for `own`."""
        try:
            outputs = self._compute_all(layer, [*own, *(call.request for call in calls)])
        except ValueError as error:
            if not calls:
                raise
            if own or calls[1:]:  # find out whose fault it is
                for call in calls:
                    self._compute_with(layer, [], [call])
                return self._compute_all(layer, own) if own else []
            self._server.refuse(calls[0], str(error))
            return []
        for call, rows in zip(calls, outputs[len(own) :], strict=True):
            self._server.answer(call, rows)
        return outputs[: len(own)]

    def _compute_all(self, layer: int, requests: list[Request]) -> list[Floats]:
        if len(requests) == 1:
            return [self._compute(layer, *requests[0])]
        first_rows = accumulate((len(each.x) for each in requests), initial=0)
        outputs = self._compute(
            layer,
            np.concatenate([each.x for each in requests]),
            np.concatenate([each.rows + first for each, first in zip(requests, first_rows, strict=False)]),
            np.concatenate([each.experts for each in requests]),
        )
        bounds = accumulate((len(each.rows) for each in requests), initial=0)
        return [outputs[start:stop] for start, stop in pairwise(bounds)]

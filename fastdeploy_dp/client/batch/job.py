"""A resumable batch job: sends the requests that have no row in the output yet, and appends their rows."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from fastdeploy_dp.client.api import AnsweringModel, RequestOutcome, failed
from fastdeploy_dp.client.batch.inputs import InputEntry, InputIndex
from fastdeploy_dp.client.batch.output import OutputFile
from fastdeploy_dp.client.batch.request import BatchRequest
from fastdeploy_dp.client.batch.sender import BatchSender
from fastdeploy_dp.client.concurrency import for_each
from fastdeploy_dp.errors import ConfigError, OperationError

SHOWN_FAILURES = 5
_CUT_OFF_MESSAGE = "the answer was cut off at max_tokens; raise max_tokens"
FIRST_REQUESTS = 100
_NO_ROUTE = re.compile("Not Found|Method Not Allowed")


@dataclass
class BatchCounts:
    """Counts the rows of the whole output file, including those from earlier runs."""

    total: int
    succeeded: int = 0
    failed: int = 0
    cut_off: int = 0
    from_earlier_runs: int = 0
    new_output_tokens: int = 0  # in this run only
    first_failures: list[str] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.succeeded + self.failed


class BatchJob:
    """Call `prepare`, then `run`. Both raise ConfigError or OperationError."""

    def __init__(
        self,
        index: InputIndex,
        output: OutputFile,
        *,
        fail_cut_off: bool,
        override_model: bool,
        mix_models: bool,
    ) -> None:
        self.counts = BatchCounts(len(index))
        self._index = index
        self._output = output
        self._fail_cut_off = fail_cut_off
        self._override_model = override_model
        self._mix_models = mix_models
        # The models whose answers are in the output, by the name that their requests asked for.
        self._models: defaultdict[str, set[AnsweringModel]] = defaultdict(set)
        self._pending = np.ones(len(index), bool)  # by position: True until a row is found for it

    def prepare(self, *, retry_failed: bool) -> None:
        """Does the work that needs no server: reads the existing output, and records invalid entries.

        The output file is modified only after it has been verified to belong to this input.
        """
        self._check_output(retry_failed)
        if retry_failed and self.counts.failed:
            self._output.keep_only(lambda row: not self._is_failure(row.outcome))
            self.counts = BatchCounts(self.counts.total)
            self._pending[:] = True
            for _, row in self._output.rows():
                self._pending[self._index.find(row.custom_id)] = False
                self._count(row.custom_id, row.outcome)
        self._output.drop_partial_row()
        self.counts.from_earlier_runs = self.counts.done
        for entry in self._entries(self._pending & self._index.is_invalid):
            self._record(entry, entry.fingerprint(), failed("bad_request", str(entry.request)))

    async def run(
        self, sender: BatchSender, defaults: Mapping[str, Any], served: Sequence[str], concurrency: int
    ) -> None:
        """Sends the pending requests. `defaults` are body fields for requests that do not set them."""
        to_send, count = self._pending & ~self._index.is_invalid, self.counts.total - self.counts.done
        early_stop = EarlyStop(lambda: map(self._request, self._entries(to_send)), served)
        # A job that is resumed goes on whatever fails, so a user can always get past this check.
        stops_on_repetition = not self.counts.from_earlier_runs and count > FIRST_REQUESTS

        async def answer(numbered: tuple[int, InputEntry]) -> None:
            turn, entry = numbered
            request = self._request(entry)
            has_image = request.image is not None
            fingerprint = await asyncio.to_thread(entry.fingerprint) if has_image else entry.fingerprint()
            outcome = await sender.send(request, defaults)
            if outcome.error and sender.outage and sender.outage.error:
                # No server is reachable. Continuing would turn the rest of the input into error rows.
                cause = sender.outage.error.message
                raise OperationError(f"{cause}; once the server is back, run the command again to resume")
            if not self.counts.succeeded:
                early_stop.check_refusal(request, outcome)
            if not self._is_failure(outcome):
                self._check_model(entry, outcome.model)
            self._record(entry, fingerprint, outcome)
            if stops_on_repetition and not self.counts.succeeded:
                early_stop.check_repetition(turn, outcome)

        await for_each(enumerate(self._entries(to_send)), answer, min(concurrency, count))

    def _request(self, entry: InputEntry) -> BatchRequest:
        if not isinstance(entry.request, BatchRequest):
            raise OperationError(f"{entry.label} was changed while the job ran; run the command again")
        return entry.request.without_model() if self._override_model else entry.request

    def _models_for(self, entry: InputEntry) -> set[AnsweringModel]:
        """The models that have answered the requests which name the same model as this one, or none."""
        is_own_choice = isinstance(entry.request, BatchRequest) and not self._override_model
        return self._models[str(self._request(entry).body.get("model", "")) if is_own_choice else ""]

    def _check_model(self, entry: InputEntry, model: AnsweringModel) -> None:
        known = self._models_for(entry)
        if known and not self._mix_models and not any(map(model.may_be, known)):
            raise ConfigError(
                f"{self._output.path} holds answers of {min(map(str, known))}, but now {model} answers; "
                "serve the first model again, choose another -o, or pass --mix-models to keep both"
            )
        known.add(model)

    def _entries(self, mask: np.ndarray) -> Iterator[InputEntry]:
        return compress(self._index, mask) if mask.any() else iter(())

    def _check_output(self, retry_failed: bool) -> None:
        """Counts the existing rows, and verifies that they belong to this input.

        Each successful row must match an entry by id and by fingerprint. A failed row may be stale, because
        the user has fixed or removed its line, but then the job needs `retry_failed`.
        """
        fingerprints = np.zeros(self.counts.total, np.uint64)
        succeeded = np.zeros(self.counts.total, bool)
        models: dict[AnsweringModel, int] = {}  # numbered, so that a row needs only a number
        model_numbers = np.zeros(self.counts.total, np.uint32)
        stale = None  # the id of a failed row whose line has since been fixed or removed
        holds_responses = False
        for number, row in self._output.rows():
            position, is_failure = self._index.find(row.custom_id), self._is_failure(row.outcome)
            holds_responses |= row.response is not None
            self._count(row.custom_id, row.outcome)
            if position is None and is_failure:
                stale = stale or row.custom_id
            elif position is None:
                raise self._output.mismatch_error(
                    f"the input has no request with the id {row.custom_id!r:.100}"
                )
            elif not self._pending[position]:
                raise self._output.mismatch_error(f"its line {number} repeats the id {row.custom_id!r:.100}")
            else:
                self._pending[position], succeeded[position] = False, not is_failure
                fingerprints[position] = row.fingerprint
                model_numbers[position] = models.setdefault(row.outcome.model, len(models))

        # Read the input again, to compare each answered entry with its row's fingerprint.
        any_matches = False
        answered, numbered_models = ~self._pending, list(models)
        for answered_at, entry in zip(np.flatnonzero(answered), self._entries(answered), strict=False):
            if entry.fingerprint() == int(fingerprints[answered_at]):
                any_matches = True
                if succeeded[answered_at]:
                    self._models_for(entry).add(numbered_models[model_numbers[answered_at]])
            elif succeeded[answered_at]:
                raise self._output.mismatch_error(f"its answer to {entry.label} is for another request")
            else:
                stale = stale or entry.custom_id
        if stale and holds_responses and not any_matches:
            raise self._output.mismatch_error("none of its rows is for a request of the input")
        if stale and not retry_failed:
            raise ConfigError(
                f"{self._output.path} has a failed row, {stale!r:.100}, for a request that is not in the "
                "input as it is now; pass --retry-failed to replace the failed rows, or choose another -o"
            )

    def _is_failure(self, outcome: RequestOutcome) -> bool:
        return outcome.error is not None or (self._fail_cut_off and outcome.is_cut_off)

    def _record(self, entry: InputEntry, fingerprint: int, outcome: RequestOutcome) -> None:
        if self._is_failure(outcome):
            error = outcome.error
            code, cause = (error.code, error.message) if error else ("cut_off", _CUT_OFF_MESSAGE)
            outcome = failed(code, f"{entry.label}: {cause}", outcome.response)
        self._output.append(entry.custom_id, fingerprint, outcome)
        self._count(entry.custom_id, outcome)
        self.counts.new_output_tokens += outcome.output_tokens

    def _count(self, custom_id: str, outcome: RequestOutcome) -> None:
        self.counts.cut_off += outcome.is_cut_off
        if not self._is_failure(outcome):
            self.counts.succeeded += 1
            return
        self.counts.failed += 1
        if len(self.counts.first_failures) < SHOWN_FAILURES:
            cause = outcome.error.message if outcome.error else f"id {custom_id}: {_CUT_OFF_MESSAGE}"
            self.counts.first_failures.append(cause)


class EarlyStop:
    """Stops a job that has had no success and is bound to fail, before it fills the output with error rows.

    It waits for a refusal instead of trusting /v1/models, because some servers answer for any model name.
    """

    def __init__(self, pending: Callable[[], Iterable[BatchRequest]], served: Sequence[str]) -> None:
        """`pending` reads the requests of this run again. `served` begins with the job's own model."""
        self._pending = pending
        self._served = served
        self._refusal: str | None = None  # None until the input has been read; empty if the job can go on
        self._first_failures: list[str] = []

    def check_refusal(self, request: BatchRequest, outcome: RequestOutcome) -> None:
        """Raises ConfigError if the server lacks this request's model or route, and so that of all others."""
        if self._refusal is None:
            self._refusal = self._shared_refusal(request, outcome)
        if self._refusal:
            raise ConfigError(self._refusal)

    def check_repetition(self, turn: int, outcome: RequestOutcome) -> None:
        """Raises OperationError once the first requests that were sent have all failed in the same way.

        `turn` counts in the order of sending. The first to finish would mislead, since failures are quick.
        """
        if turn < FIRST_REQUESTS and outcome.error:
            self._first_failures.append(re.sub(r"\d+", "", outcome.error.message))
            if self._first_failures.count(self._first_failures[0]) == FIRST_REQUESTS:
                raise OperationError(
                    f"the first {FIRST_REQUESTS} requests all failed with {outcome.error.message!r}; fix "
                    "that and add --retry-failed, or run the command again as it is to send the rest"
                )

    def _shared_refusal(self, request: BatchRequest, outcome: RequestOutcome) -> str | None:
        if not outcome.error or not outcome.response:
            return None
        if outcome.status == 404 and self._names_other_model(request):
            message = (
                f"every request names a model that is not served, such as {request.body['model']!r:.100}; "
                f"pass --override-model to send them to {self._served[0]}"
            )
            return message if all(map(self._names_other_model, self._pending())) else ""
        body = str(outcome.response.body)
        if "unsupported_route" in body or (outcome.status in (404, 405) and _NO_ROUTE.search(body)):
            message = (
                f"every request is for {request.route}, which the server does not offer "
                f"({outcome.error.message!r}); correct the input's url, or use another model or engine"
            )
            return message if all(other.route == request.route for other in self._pending()) else ""
        return None

    def _names_other_model(self, request: BatchRequest) -> bool:
        return "model" in request.body and request.body["model"] not in self._served

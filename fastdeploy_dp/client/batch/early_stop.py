"""Stops a job that is bound to fail on every request, before it fills the output with error rows."""

import re
from collections.abc import Callable, Iterable, Sequence

from fastdeploy_dp.client.batch.outcome import RequestOutcome
from fastdeploy_dp.client.batch.request import BatchRequest
from fastdeploy_dp.errors import ConfigError, OperationError

FIRST_REQUESTS = 100
_NO_ROUTE = re.compile("Not Found|Method Not Allowed")


class EarlyStop:
    """Looks at the failures of a job that has had no success yet.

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

"""Checks the servers before a job's first request.

A wrong URL, key or model name then gives one error message instead of a file full of error rows.
"""

import asyncio
import time
from collections.abc import Callable

from fastdeploy_dp.client.batch.sender import BatchSender
from fastdeploy_dp.errors import ConfigError, OperationError

# Long enough for a launcher that was started together with the job to open its port.
UNREACHABLE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.5


async def wait_until_serving(sender: BatchSender, startup_timeout: float, say: Callable[[str], None]) -> None:
    """Waits until at least one server is ready. Raises OperationError."""
    began, announced = time.monotonic(), False
    while True:
        outcomes = await sender.get_from_all("/health")
        failures = [outcome.error for outcome in outcomes if outcome.error and outcome.status in (None, 503)]
        if len(failures) < len(outcomes):
            return
        cause, waited = failures[0].message, time.monotonic() - began
        if waited > UNREACHABLE_TIMEOUT and not any(outcome.response for outcome in outcomes):
            raise OperationError(f"{cause}; check the URL, and that the server runs")
        if waited > startup_timeout:
            raise OperationError(f"{cause}; raise --startup-timeout if the server is still loading")
        if not announced:
            say(f"Waiting for the server: {cause}")
            announced = True
        await asyncio.sleep(_POLL_INTERVAL)


async def served_models(sender: BatchSender, wanted: str | None) -> list[str]:
    """The names that the servers list, with `wanted` first if it is given.

    Raises ConfigError if the model is not served, and OperationError if the API key is refused.
    """
    outcomes = await sender.get_from_all("/v1/models")
    for outcome in outcomes:
        if outcome.error and outcome.status in (401, 403):
            raise OperationError(f"{outcome.error.message}; set FD_DP_API_KEY to the server's key")
    cards = [card for outcome in outcomes for card in outcome.body_objects("data")]
    served = list(dict.fromkeys(card["id"] for card in cards if isinstance(card.get("id"), str)))
    if wanted and served and wanted not in served:
        names = ", ".join(served)
        raise ConfigError(f"the server has no model {wanted!r}; pass --model with one of: {names:.500}")
    if not (wanted or served):
        raise ConfigError("the server lists no model at /v1/models; check the URL, or pass --model")
    return list(dict.fromkeys([wanted, *served])) if wanted else served


async def count_ranks(sender: BatchSender) -> int:
    """The number of distinct ranks behind all URLs. A server without /status counts as one rank."""
    listings = [outcome.body_objects("ranks") for outcome in await sender.get_from_all("/status")]
    ranks = {
        repr((rank.get("node_id"), rank.get("rank"), rank.get("pid"))) for each in listings for rank in each
    }
    return len(ranks) + listings.count([])

"""Waits for a server, and finds out by trying what it can do."""

import asyncio
from collections.abc import Callable

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.dialect import Json
from fastdeploy_dp.external.engines import dialect_for
from fastdeploy_dp.external.server import UNREACHABLE, Refused, Server, describe
from fastdeploy_dp.ipc.proxy import CHAT, COMPLETIONS

POLL_INTERVAL = 0.1
TRIALS: list[tuple[str, str, Json]] = [
    ("generate", COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}),
    ("generate", CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
    ("embed", "/v1/embeddings", {"input": "Hi"}),
    ("rerank", "/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    ("score", "/v1/score", {"text_1": "Hi", "text_2": "Hi"}),
    ("classify", "/classify", {"input": "Hi"}),
]

Probe = tuple[str, bytes]  # a route and a body that the server has answered


async def await_server(server: Server, cfg: Config, on_phase: Callable[[str], None]) -> None:
    """Returns when it is healthy, with its dialect and models known. The caller sets the deadline."""
    reported = None
    while obstacle := await _meet(server, cfg):
        if cfg.attach and obstacle != reported:
            on_phase(f"waiting for {server.url}, which {obstacle}")
            reported = obstacle
        await asyncio.sleep(POLL_INTERVAL)


async def _meet(server: Server, cfg: Config) -> str | None:
    try:
        cards = await server.cards()
    except Refused as refusal:
        _check_key(server, refusal)
        if refusal.status != 404:
            return f"answers {refusal}"
        cards = []
    except (*UNREACHABLE, msgspec.DecodeError) as error:
        return f"does not answer ({describe(error)})"
    card = cards[0] if cards else {}
    server.dialect = dialect_for(cfg, card.get("owned_by"))
    server.models = [str(card.get("id")) for card in cards] or [cfg.served_model_name or cfg.model]
    length = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
    server.max_model_len = length if isinstance(length, int) else cfg.max_model_len or 0
    try:
        ailment = await server.health()
    except asyncio.TimeoutError:
        return "is slow to answer"
    if (
        ailment
        and cards
        and not server.dialect.owner
        and server.health_path == "/health"
        and "404" in ailment
    ):
        server.health_path = "/v1/models"
    return ailment


async def try_tasks(server: Server, timeout: float) -> dict[str, Probe]:
    """Raises StartupError if it can do nothing that we know."""
    tasks: dict[str, Probe] = {}
    answers = []
    for task, path, fields in TRIALS:
        if task not in tasks:
            body = msgspec.json.encode({"model": server.models[0], **fields})
            try:
                await server.read(path, body, timeout)
                tasks[task] = path, body
            except Refused as refusal:
                _check_key(server, refusal)
                answers.append(f"{path} with {refusal}")
            except UNREACHABLE as error:
                raise StartupError(f"{server.url} broke off a trial request: {describe(error)}") from None
    if not tasks:
        raise StartupError(f"{server.url} is up but serves nothing; it answers {answers[0]}")
    return tasks


def _check_key(server: Server, refusal: Refused) -> None:
    if refusal.status in (401, 403):
        raise StartupError(f"{server.url} refuses our key; put the one that it wants in FD_DP_ENGINE_API_KEY")

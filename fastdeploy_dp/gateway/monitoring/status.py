"""/status, and the page that shows it."""

import base64
import hashlib
import re
import time
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from starlette.responses import HTMLResponse

from fastdeploy_dp.config.credentials import ADMIN_KEY_NAME
from fastdeploy_dp.experts.placement import fullest_set
from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.builtin.backend import BuiltinBackend
from fastdeploy_dp.gateway.dispatch.comparison import Tally, answers_in
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.ipc.control import Member, ServedModel
from fastdeploy_dp.ipc.counters import HISTOGRAM_WIDTH, NO_RANK, Column, ShareColumn, health_of, token_counts
from fastdeploy_dp.ipc.messages import Load

# For when another API server made the finding. Its log has the details.
_REASONS = {
    "ejected": "fails requests that other ranks serve",
    "slow": "is far slower than its peers",
    "unreachable": "cannot be reached",
}


def add_status_routes(app: FastAPI, gateway: Gateway) -> None:
    page = (files(__package__) / "page.html").read_text(encoding="utf-8")
    headers = {"content-security-policy": _security_policy(page), "cache-control": "no-cache"}
    app.state.open_paths.add("/")  # it holds no data, and asks for the key itself

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def show_page() -> Response:
        return HTMLResponse(page, headers=headers)

    @app.get("/status")
    async def show_status() -> Response:
        return json_response(_status(gateway))


def _security_policy(page: str) -> str:
    """Lets the page run only its own code, and reach only this server."""
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return f"{policy}; frame-ancestors 'none'"


def _status(gateway: Gateway) -> dict[str, Any]:
    membership = gateway.membership
    return {
        "stage": membership.stage,
        "controller_pid": membership.controller_pid,
        "launcher_silent_s": round(gateway.launcher_silence, 1),
        "model": membership.served[0].names[0],
        "tasks": sorted(gateway.tasks),
        "models": [_model_status(gateway, model) for model in membership.served],
        "version": membership.launcher_version,
        "ranks": [rank_status(gateway, member) for member in membership.members],
        "api_servers": msgspec.to_builtins(membership.api_servers),
        "totals": _totals(gateway),
        "queued": queue_status(gateway),
        "events": msgspec.to_builtins(membership.events[::-1]),
    }


def _model_status(gateway: Gateway, model: ServedModel) -> dict[str, Any]:
    members = [member for member in gateway.membership.members if member.model == model.key]
    ready, error = sum(member.state == "ready" for member in members), gateway.error_of(model)
    unready = "idle" if model.loads_on_demand else "waiting"
    if model.loads_on_demand and any(member.state == "starting" or member.phase for member in members):
        unready = "loading"
    state = "failed" if error else "fetching" if not model.versions else "serving" if ready else unready
    cfg = gateway.settings.models[model.key]
    return {
        "name": model.names[0],
        "aliases": model.names[1:],
        "engine": "attached" if cfg.attach else cfg.engine,
        "state": "leaving" if model.is_leaving else state,
        "error": error,
        "progress": model.progress,
        "tasks": sorted({task for m in members if m.announcement for task in m.announcement.tasks}),
        "max_model_len": gateway.max_len_of(model),
        "ranks": len(members),
        "ready_ranks": ready,
        "experts": experts_status(gateway, model),
        "paused": model.pause is not None,
        "weights": next((weights.name for weights in model.weights.values()), None),
        "comparison": comparison_status(gateway, model),
    }


def comparison_status(gateway: Gateway, model: ServedModel) -> list[dict[str, Any]]:
    """The old ranks and the new ones, since the rolling restart or the canary began. Empty without one."""

    def side(*, is_new: bool) -> dict[str, Any]:
        members, tally = gateway.dispatcher.comparison.side(model.key, is_new=is_new)
        answers = int(answers_in(tally))

        def mean(total: Tally, count: float) -> float | None:
            return round(float(tally[total] / count), 4) if count else None

        return {
            "side": "new" if is_new else "old",
            "weights": members[0].weights.name if members else None,
            "ranks": [member.rank for member in members],
            "answers": answers,
            "errors": int(tally[Tally.ERRORS]),
            "finish_reasons": {"stop": int(tally[Tally.STOP]), "length": int(tally[Tally.LENGTH])},
            "mean_tokens": mean(Tally.TOKENS, answers),
            "mean_seconds": mean(Tally.SECONDS, answers),
            "mean_first_token_seconds": mean(Tally.FIRST_TOKEN_SECONDS, tally[Tally.FIRST_TOKENS]),
        }

    return [side(is_new=False), side(is_new=True)] if model.trial else []


def experts_status(gateway: Gateway, model: ServedModel) -> dict[str, Any] | None:
    """None without expert parallelism."""
    members = [member for member in gateway.membership.members if member.model == model.key]
    if not (found := fullest_set(members)):
        return None
    experts, copies = found
    rows = [0] * experts.total
    for member in members:
        if member.experts and member.experts.of == experts:
            for expert, count in expert_rows(gateway, member).items():
                rows[expert] += count
    return {
        "total": experts.total,
        "replicas": experts.replicas,
        "copies": copies,
        "single_copy": [expert for expert, count in enumerate(copies) if count == 1],
        "missing": [expert for expert, count in enumerate(copies) if not count],
        "rows": rows,
    }


def expert_rows(gateway: Gateway, member: Member) -> dict[int, int]:
    """For each expert that the rank holds, the rows that its process has computed in all layers."""
    link = gateway.dispatcher.links.get(member.rank)
    if not (link and link.load.expert_rows and member.experts):
        return {}
    return {expert: link.load.expert_rows[expert] for expert in member.experts.ids}


def queue_status(gateway: Gateway) -> dict[str, dict[str, float]]:
    """By key name, which is empty without keys."""
    names = {*(gateway.credentials.key_names.values() or [None]), ADMIN_KEY_NAME}
    return {
        name or "": {
            "weight": gateway.cfg.key_weights.get(name or "", 1),
            "waiting": int(row[ShareColumn.WAITING]),
            "running": int(row[ShareColumn.RUNNING]),
            "tokens_total": int(row[ShareColumn.TOKENS]),
            "waits_total": int(row[ShareColumn.WAITS]),
            "wait_seconds_total": float(row[ShareColumn.WAIT_SECONDS]),
        }
        for name, row in gateway.dispatcher.shares.totals_by_name().items()
        if name in names
    }


def _totals(gateway: Gateway) -> dict[str, Any]:
    """Counts since the launcher started, removed ranks included. Two readings give rates and means."""
    row = gateway.counters.array.sum(axis=(0, 1))

    def latency(histogram: Column) -> dict[str, float]:
        *counts, seconds = row[histogram : histogram + HISTOGRAM_WIDTH].tolist()
        return {"count": int(sum(counts)), "seconds": seconds}

    return {
        "run": gateway.run_id,
        "clock": time.monotonic(),  # the same in all API servers, since they share a machine
        **token_counts(row),
        "requests_total": int(row[Column.REQUESTS]),
        "moved_total": int(row[Column.MOVED]),
        # Unlike requests_total, these two also count sequences that never reached a rank.
        "ended_total": int(row[Column.ENDED_STOP : Column.ENDED_ERROR + 1].sum()),
        "failed_total": int(row[Column.ENDED_ERROR]),
        "rejected_total": int(row[Column.REJECTED]),
        "open": int(gateway.counters.array[:, NO_RANK, Column.OPEN].sum()),
        "first_token": latency(Column.FIRST_TOKEN),
        "inter_token": latency(Column.INTER_TOKEN),
    }


def rank_status(gateway: Gateway, member: Member) -> dict[str, Any]:
    link = gateway.dispatcher.links.get(member.rank)
    load = link.load if link else Load()
    row = gateway.counters.array[:, member.rank].sum(axis=0)
    model = next(model for model in gateway.membership.served if model.key == member.model)
    is_external = gateway.settings.models[model.key].is_external
    return {
        "rank": member.rank,
        "model": model.names[0],
        "id": member.id and msgspec.structs.asdict(member.id),
        "role": member.role,
        "state": member.shown_state,
        "phase": member.phase,
        "paused": member.is_paused and not member.lacks_weights,
        "weights": member.weights.name or None,
        "version": member.code_version,
        "health": (health := health_of(row)),
        "health_reason": link.health_reason
        if link and link.health == health != "ok"
        else _REASONS.get(health),
        "group": member.group,
        "devices": member.devices,
        "experts": len(member.experts.ids) if member.experts else None,
        "expert_ids": member.experts.ids if member.experts else None,
        "node_id": member.node_id,
        "pid": member.pid,
        "engine_pid": (link and link.announcement.engine_pid) if is_external else member.pid,
        "model_version": link and link.announcement.model_version,
        "resume_strategies": (link and link.announcement.resume_strategies) or None,
        "restarts": member.restarts,
        "crashes": member.crashes,
        "running": load.running,
        "waiting": load.waiting,
        "requests_total": int(row[Column.REQUESTS] + row[Column.HANDED_OVER]),
        **token_counts(row),
        "kv_blocks_used": load.kv_blocks_used,
        "kv_blocks_total": link.announcement.kv_blocks if link else 0,
        "prefill_tokens_total": member.earlier_prefill_tokens + load.prefill_tokens,
        "restored_tokens": load.restored_tokens,
        "received_tokens": load.received_tokens,
        "host_blocks_used": load.host_blocks_used,
        "kv_sources": _kv_sources(gateway, link),
        "cache_manager_pid": load.cache_manager_pid,
        "last_error": member.last_error,
    }


def _kv_sources(gateway: Gateway, link: RankLink | None) -> list[dict[str, Any]]:
    """For a decode rank: the latest transfer check from each prefill rank."""
    if link is None or not isinstance(backend := gateway.dispatcher.backends[link.version], BuiltinBackend):
        return []
    return [
        {"rank": rank, "usable": check.worked, "protocol" if check.worked else "error": check.detail}
        for rank, check in sorted(backend.transfer_checks.results_of(link).items())
    ]

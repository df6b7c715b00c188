"""The whole deployment's metrics, under vLLM's names with our prefix, and external engines' own."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from fastdeploy_dp.external.engines import api_for
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.monitoring.status import (
    comparison_status,
    expert_rows,
    experts_status,
    queue_status,
    rank_status,
)
from fastdeploy_dp.gateway.proxy.backend import ProxyBackend
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.counters import (
    HISTOGRAM_WIDTH,
    MOVE_KINDS,
    NO_RANK,
    SECONDS_BUCKETS,
    Column,
    move_column,
)

PREFIX = "fastdeploy_dp:"
LABELS = ["model_name", "rank"]

_GAUGES: list[tuple[str, str, Callable[[dict[str, Any]], float | None]]] = [
    ("num_requests_running", "Sequences in the batch", lambda rank: rank["running"]),
    (
        "kv_cache_usage_perc",
        "Share of KV blocks held",
        lambda r: r["kv_blocks_used"] / r["kv_blocks_total"] if r["kv_blocks_total"] else None,
    ),
    ("rank_ready", "1 while the rank takes requests", lambda rank: rank["state"] == "ready"),
    (
        "rank_disabled",
        "1 while it is out of service on purpose: disabled, paused or idle",
        lambda r: r["state"] in ("disabled", "idle") or r["paused"],
    ),
    ("rank_avoided", "1 while the rank is ejected, slow or unreachable", lambda rank: rank["health"] != "ok"),
]
_COUNTERS = [
    ("requests", "Sequences first sent to the rank", Column.REQUESTS),
    ("requests_moved", "Sequences moved off the rank", Column.MOVED),
    ("requests_paused", "Sequences paused to make room for others", Column.PAUSED),
    ("requests_handed_over", "Sequences that came with a prefill rank's KV", Column.HANDED_OVER),
    ("prompt_tokens", "Prompt tokens", Column.PROMPT_TOKENS),
    ("generation_tokens", "Generated tokens", Column.GENERATED_TOKENS),
    ("prefix_cache_queries", "Prompt tokens looked up in the cache", Column.PROMPT_TOKENS),
    ("prefix_cache_hits", "Prompt tokens found in the cache", Column.CACHED_TOKENS),
]
_BY_KEY_NAME = [
    ("key_requests_waiting", "Sequences that wait for room on a rank", "waiting"),
    ("key_requests_running", "Sequences on a rank", "running"),
    ("key_tokens_total", "Uncached prompt tokens and generated tokens", "tokens_total"),
    ("key_queue_waits_total", "Waits for room that have ended, however short", "waits_total"),
    ("key_queue_seconds_total", "The length of those waits", "wait_seconds_total"),
]
_COMPARED = [
    ("answers_stopped", "Answers that ended by themselves, since the rolling restart began", "stop"),
    ("answers_at_length", "Answers that reached their length limit", "length"),
    ("errors", "Attempts that failed", "errors"),
    ("mean_answer_tokens", "The mean length of an answer", "mean_tokens"),
    ("mean_answer_seconds", "The mean time from arrival to the end", "mean_seconds"),
    ("mean_first_token_seconds", "The mean time from arrival to the first token", "mean_first_token_seconds"),
]
_ENDINGS = {
    "stop": Column.ENDED_STOP,
    "length": Column.ENDED_LENGTH,
    "abort": Column.ENDED_ABORT,
    "error": Column.ENDED_ERROR,
}
_HISTOGRAMS = [
    ("request_queue_time_seconds", "Waiting for a rank, and for a place in its batch", Column.QUEUE),
    ("time_to_first_token_seconds", "From arrival to the first token", Column.FIRST_TOKEN),
    ("inter_token_latency_seconds", "Between a sequence's tokens", Column.INTER_TOKEN),
    ("e2e_request_latency_seconds", "From arrival to the end", Column.END_TO_END),
]
ANSWER_TIMEOUT = 5.0
# A sample from which a cache hit could be told: hits themselves, or the work that a prompt took.
_SHOWS_CACHE_HITS = re.compile(r"^(# \w+ )?[\w:]*(cache|hit|prefill|prompt).*\n?", re.MULTILINE)
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]


def add_metrics_routes(app: FastAPI, gateway: Gateway) -> None:
    registry = CollectorRegistry()
    registry.register(DeploymentMetrics(gateway))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=_MEDIA_TYPE)

    @app.get("/metrics/engines")
    async def metrics_of_engines() -> Response:
        return Response(await engine_metrics(gateway), media_type=_MEDIA_TYPE)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    about: str,
    samples: Mapping[Any, float | None],
    labels: Sequence[str] = LABELS,
) -> Metric:
    """The keys of `samples` are tuples with a value for each label. A sample that is None is left out."""
    family = kind(PREFIX + name, about, labels=labels)
    for values, sample in samples.items():
        if sample is not None:
            family.add_metric(list(map(str, values)), sample)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)


class DeploymentMetrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._models: dict[int, str] = {}  # by rank, including ranks that have gone
        self._follow(gateway.membership)
        gateway.watchers.append(self._follow)

    def _follow(self, membership: Membership) -> None:
        names = {model.key: model.first_name for model in membership.served}
        self._models |= {member.rank: names[member.model] for member in membership.members}

    def collect(self) -> Iterator[Metric]:
        members = self._gateway.membership.members
        ranks = {(self._models[m.rank], m.rank): rank_status(self._gateway, m) for m in members}
        for name, about, read in _GAUGES:
            yield _gauge(name, about, {labels: read(rank) for labels, rank in ranks.items()})
        shares, served = self._gateway.dispatcher.shares, self._gateway.membership.served
        in_engines = {labels: rank["waiting"] for labels, rank in ranks.items()}
        in_gateway = {(model.first_name, "none"): shares.waiting_for(model.key) for model in served}
        yield _gauge("num_requests_waiting", "Sequences in a queue", {**in_engines, **in_gateway})
        for field, about in (("restarts", "Restarts, planned or not"), ("crashes", "Deaths and stalls")):
            yield _counter(f"rank_{field}", about, {labels: rank[field] for labels, rank in ranks.items()})
        queued = queue_status(self._gateway).items()
        for name, about, field in _BY_KEY_NAME:
            family = _counter if name.endswith("_total") else _gauge
            yield family(name, about, {(key_name,): each[field] for key_name, each in queued}, ["key_name"])
        yield from self._from_counters(self._gateway.membership)
        yield from self._of_experts(self._gateway)
        yield from self._of_weights(ranks)

    def _of_weights(self, ranks: Mapping[tuple[str, int], dict[str, Any]]) -> Iterator[Metric]:
        served = self._gateway.membership.served
        paused = {(model.first_name,): model.pause is not None for model in served}
        yield _gauge("paused", "1 while generation is held", paused, ["model_name"])
        named = {(*labels, rank["weights"]): 1 for labels, rank in ranks.items() if rank["weights"]}
        yield _gauge("rank_weights_info", "Names the rank's weights", named, [*LABELS, "weights"])
        sides = {
            (model.first_name, side["side"], side["weights"]): side | side["finish_reasons"]
            for model in served
            for side in comparison_status(self._gateway, model)
        }
        for name, about, field in _COMPARED:
            samples = {labels: side[field] for labels, side in sides.items()}
            yield _gauge(f"rollout_{name}", about, samples, ["model_name", "side", "weights"])

    def _from_counters(self, membership: Membership) -> Iterator[Metric]:
        ranks, first_model = [member.rank for member in membership.members], membership.served[0].first_name
        totals = self._gateway.counters.array.sum(axis=0)
        # Ranks that were scaled away keep their series, or sums would fall.
        numbers = sorted({*ranks, *np.flatnonzero(totals[:NO_RANK].any(axis=1)).tolist()})
        rows = {(self._models.get(number, first_model), str(number)): totals[number] for number in numbers}
        for name, about, column in _COUNTERS:
            yield _counter(name, about, {labels: row[column] for labels, row in rows.items()})
        for name, about, column in _HISTOGRAMS:
            histogram = HistogramMetricFamily(PREFIX + name, about, labels=LABELS)
            for labels, row in rows.items():
                *counts, total = row[column : column + HISTOGRAM_WIDTH]
                bounds = [*map(str, SECONDS_BUCKETS), "+Inf"]
                histogram.add_metric(labels, list(zip(bounds, np.cumsum(counts), strict=True)), total)
            yield histogram
        ended = {
            (*labels, reason): row[column]
            for labels, row in {**rows, (first_model, "none"): totals[NO_RANK]}.items()
            for reason, column in _ENDINGS.items()
        }
        yield _counter("request_success", "Sequences ended", ended, [*LABELS, "finished_reason"])
        moves = {
            (model, *kind): sum(row[move_column(*kind)] for (name, _), row in rows.items() if name == model)
            for model in dict.fromkeys([first_model, *(name for name, _ in rows)])
            for kind in MOVE_KINDS
        }
        yield _counter("moves", "Moves to another rank", moves, ["model_name", "strategy", "outcome"])
        yield _counter("requests_rejected", "Answered with 429", {(): totals[NO_RANK, Column.REJECTED]}, [])
        yield _gauge("sequences_open", "Admitted and not ended", {(): totals[NO_RANK, Column.OPEN]}, [])

    def _of_experts(self, gateway: Gateway) -> Iterator[Metric]:
        models = {
            m.first_name: status for m in gateway.membership.served if (status := experts_status(gateway, m))
        }
        held: dict[tuple[str, int], int] = {}
        rows: dict[tuple[str, int, int], int] = {}
        for member in gateway.membership.members:
            if member.experts:
                held[labels := (self._models[member.rank], member.rank)] = len(member.experts.ids)
                rows |= {(*labels, expert): count for expert, count in expert_rows(gateway, member).items()}
        yield _gauge("rank_experts", "Experts that the rank holds in each layer", held)
        yield _counter("expert_rows", "Rows that the expert has computed", rows, [*LABELS, "expert"])
        copies = {(name, n): count for name, each in models.items() for n, count in enumerate(each["copies"])}
        yield _gauge("expert_copies", "Ranks that answer for the expert", copies, ["model_name", "expert"])
        for field, who in (("single_copy", "only one rank"), ("missing", "no rank")):
            counts = {(name,): len(each[field]) for name, each in models.items()}
            yield _gauge(f"experts_{field}", f"Experts that {who} answers for", counts, ["model_name"])


async def engine_metrics(gateway: Gateway) -> bytes:
    names = {model.key: model.first_name for model in gateway.membership.served}
    backends = {link: gateway.dispatcher.backends[link.version] for link in gateway.dispatcher.links.values()}
    links = {link: backend for link, backend in backends.items() if isinstance(backend, ProxyBackend)}
    labels = [{"model_name": names[link.member.model], "rank": str(link.rank)} for link in links]
    registry = CollectorRegistry()
    pages = await asyncio.gather(*(_page(gateway, link, backend) for link, backend in links.items()))
    registry.register(_MergedPages(list(zip(labels, pages, strict=True))))
    return await asyncio.to_thread(generate_latest, registry)  # each of vLLM's pages has hundreds of lines


async def _page(gateway: Gateway, link: RankLink, backend: ProxyBackend) -> str | None:
    try:
        answer = await asyncio.wait_for(backend.engine_metrics(link), ANSWER_TIMEOUT)
    except asyncio.TimeoutError:
        return None
    if answer.status != 200:
        return None
    page = answer.body.decode(errors="replace")
    # Without a salt, one key name could test guesses at another's prompt by watching these counters.
    may_share_cache = gateway.cfg.api_key_file and api_for(backend.cfg).cache_isolation != "salt"
    return _SHOWS_CACHE_HITS.sub("", page) if may_share_cache else page


class _MergedPages(Collector):
    def __init__(self, pages: list[tuple[Labels, str | None]]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        up = GaugeMetricFamily("fastdeploy_dp:engine_metrics_up", "1 if the rank's engine gave its metrics")
        for ours, page in self._pages:
            families = _parsed(page)
            up.add_sample(up.name, ours, families is not None)
            for family in families or ():
                samples = [
                    sample._replace(labels=_labelled(sample.labels, ours)) for sample in family.samples
                ]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        yield up
        yield from merged.values()


def _parsed(page: str | None) -> Iterable[Metric] | None:
    try:
        return None if page is None else list(text_string_to_metric_families(page))
    except (ValueError, IndexError):
        return None


def _labelled(own: Labels, ours: Labels) -> Labels:
    """An engine's own `rank` becomes `exported_rank`, as Prometheus would rename it."""
    return ours | {"exported_rank" if name == "rank" else name: value for name, value in own.items()}

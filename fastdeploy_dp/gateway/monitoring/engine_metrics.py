"""External engines' own metrics, from all ranks, as one page."""

import asyncio
import re
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.proxy.backend import ProxyBackend

ANSWER_TIMEOUT = 5.0
# A sample from which a cache hit could be told: hits themselves, or the work that a prompt took.
_SHOWS_CACHE_HITS = re.compile(r"^(# \w+ )?[\w:]*(cache|hit|prefill|prompt).*\n?", re.MULTILINE)

Labels = dict[str, str]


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
    may_share_cache = gateway.cfg.api_key_file and adapter_for(backend.cfg).cache_isolation != "salt"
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

"""What /status and /metrics say about expert parallelism."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fastdeploy_dp.experts.placement import fullest_set
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.ipc.control import Member, ServedModel


def experts_status(gateway: Gateway, model: ServedModel) -> dict[str, Any] | None:
    """None without expert parallelism."""
    members = [member for member in gateway.membership.members if member.model == model.key]
    if not (found := fullest_set(members)):
        return None
    experts, copies = found
    rows = [0] * experts.total
    for member in members:
        if member.experts and member.experts.of == experts:
            for expert, count in _rows_of(gateway, member).items():
                rows[expert] += count
    return {
        "total": experts.total,
        "replicas": experts.replicas,
        "copies": copies,
        "single_copy": [expert for expert, count in enumerate(copies) if count == 1],
        "missing": [expert for expert, count in enumerate(copies) if not count],
        "rows": rows,
    }


def _rows_of(gateway: Gateway, member: Member) -> dict[int, int]:
    """For each expert that the rank holds, the rows that its process has computed in all layers."""
    link = gateway.dispatcher.links.get(member.rank)
    if not (link and link.load.expert_rows and member.experts):
        return {}
    return {expert: link.load.expert_rows[expert] for expert in member.experts.ids}


def expert_metrics(gateway: Gateway, prefix: str) -> Iterator[Metric]:
    def gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(prefix + name, about, labels=["model_name", *labels])

    held = gauge("rank_experts", "Experts that the rank holds in each layer", "rank")
    available = gauge("expert_copies", "Ranks that answer for the expert", "expert")
    single = gauge("experts_single_copy", "Experts that only one rank answers for")
    absent = gauge("experts_missing", "Experts that no rank answers for")
    rows = CounterMetricFamily(
        prefix + "expert_rows", "Rows that the expert has computed", labels=["model_name", "rank", "expert"]
    )
    for model in gateway.membership.served:
        if status := experts_status(gateway, model):
            name = model.first_name
            single.add_metric([name], len(status["single_copy"]))
            absent.add_metric([name], len(status["missing"]))
            for expert, count in enumerate(status["copies"]):
                available.add_metric([name, str(expert)], count)
            for member in gateway.membership.members:
                if member.model == model.key and member.experts:
                    held.add_metric([name, str(member.rank)], len(member.experts.ids))
                    for expert, count in _rows_of(gateway, member).items():
                        rows.add_metric([name, str(member.rank), str(expert)], count)
    yield from (held, available, single, absent, rows)

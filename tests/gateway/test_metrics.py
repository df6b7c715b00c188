import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness.deployment import ROOT, wait_for


@pytest.fixture(scope="module")
def served(launch_shared):
    return launch_shared("--dp", 1, "--max-num-seqs", 2)


def test_the_counts_add_up_to_what_clients_got(served):
    expected = {
        "requests_total": 3,
        "prompt_tokens_total": 81,
        "generation_tokens_total": 14,
        "prefix_cache_queries_total": 81,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 11,
        "e2e_request_latency_seconds_count": 3,
        "request_success_total": 3,
        "requests_moved_total": 0,
        "rank_restarts_total": 0,
    }
    before = {name: served.metric(name, rank="0") for name in expected}
    prefilled = served.total("prefill_tokens_total")
    served.complete(prompt="m" * 40, max_tokens=5)
    served.stream(prompt="m" * 40, max_tokens=7).whole()
    served.complete(prompt="m", logit_bias={ord("a"): 100}, stop="aa")
    served.complete(max_tokens=-1)
    assert {name: served.metric(name, rank="0") - before[name] for name in expected} == expected
    assert served.metric("request_success_total", finished_reason="stop") == served.metric("rank_ready") == 1
    parts = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    first, between, whole = (served.metric(f"{part}_seconds_sum") for part in parts)
    assert 0 < first < first + between <= whole
    assert served.total("prefill_tokens_total") - prefilled == 81 - 32


def test_the_queue_shows_while_it_lasts(served):
    def gauges():
        return [
            served.metric(name) for name in ("num_requests_running", "num_requests_waiting", "sequences_open")
        ]

    served.set_fault("hold")  # until all choices have reached the rank
    stream = served.stream(n=5, max_tokens=4)
    wait_for(lambda: gauges() == [0, 5, 5])
    served.set_fault("hold", 2)
    wait_for(lambda: gauges() == [2, 3, 5])
    assert 0 < served.metric("kv_cache_usage_perc") < 1
    served.clear_fault("hold")
    stream.whole()
    wait_for(lambda: gauges() == [0, 0, 0])
    assert served.metric("kv_cache_usage_perc") == 0


def monitoring_queries():
    folder = ROOT / "configs/monitoring"
    dashboard = json.loads((folder / "grafana.json").read_text())
    [group] = yaml.safe_load((folder / "alerts.yml").read_text())["groups"]
    parts = [*group["rules"], *(target for panel in dashboard["panels"] for target in panel["targets"])]
    variables = [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    return [*(part["expr"] for part in parts), *variables]


def test_the_dashboard_and_the_alerts_name_only_metrics_and_labels_that_exist(served):
    families = text_string_to_metric_families(served.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    added_by_prometheus = {"up", "instance", "job"}
    operators = {"by", "without", "ignoring", "and", "unless", "sum", "count"}
    for query in monitoring_queries():
        bare = re.sub(r'"[^"]*"|\[[^]]*\]', "", query)
        words = set(re.findall(r"\b[a-z][\w:]*\b(?![(:])", bare)) - operators
        named = [sample for sample in samples if sample.name in words]
        known = {word for sample in named for word in (sample.name, *sample.labels)}
        assert words and words <= known | added_by_prometheus, query
        for label, value in re.findall(r'(\w+)="([^"]*)"', query):
            assert label in added_by_prometheus or any(s.labels.get(label) == value for s in named), query

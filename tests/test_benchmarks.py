"""The arithmetic of the side-by-side benchmarks, and their doubles. Nothing here is timed."""

import json
import math
import sys
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest

from benchmarks import gateway, peers, publish
from benchmarks.comparisons import Comparison, Results, Row, load
from benchmarks.contenders import Contender
from benchmarks.engine import Costs
from fastdeploy_dp.cli.main import main
from harness.tiny_models import write_tiny_model

SPEED = Row("speed <fast>", "tok/s", 1.5)
COST = Row("cost", "s", 1.0, more_is_better=False)


def test_each_side_is_represented_by_its_best_settings(monkeypatch):
    rates = {"ours": [30, 60, 40], "lucky": [20, 10, 10], "steady": [19, 20, 20], "slow": [5]}
    monkeypatch.setattr(peers, "Trial", lambda work, contender: iter(rates[contender.name]).__next__)
    ours, *theirs = (Contender(name, None) for name in rates)
    comparison = peers.race(SPEED, None, [ours], theirs, rounds=3)
    assert (comparison.theirs, comparison.samples) == ("steady", rates)
    assert comparison.ratio_text == "2.00x (1.58 to 3.00)" and comparison.met


def test_the_docs_get_the_newest_results_that_are_not_in_doubt(tmp_path, monkeypatch):
    path, page, chart = tmp_path / "results.json", tmp_path / "page.md", tmp_path / "chart.svg"
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [0] * 4096)
    Results(path).add(Comparison(SPEED, "us", "them", {"us": [9], "them": [1]}))
    later = Results(path)
    later.add(Comparison(SPEED, "us", "them", {"us": [2], "them": [1]}))
    later.add(Comparison(COST, "us", "them", {"us": [3], "them": [2]}))
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [90] * 4096)
    Results(path).add(Comparison(Row("crowded", "s", None), "us", "them", {"us": [1], "them": [1]}))
    assert [each.ratio for each in load(path)] == [2, 1.5, 1]

    page.write_text(publish.PAGE.read_text())
    monkeypatch.setattr(publish, "PAGE", page)
    monkeypatch.setattr(publish, "CHART", chart)
    monkeypatch.setattr(sys, "argv", ["publish", str(path)])
    publish.main()
    text = page.read_text()
    assert "| 2.00x (one round) |" in text and "**1.50x (one round), missed**" in text
    assert "crowded" not in text and "## Measure an endpoint" in text
    assert {SPEED.work, "1.50x"} <= set(ElementTree.parse(chart).getroot().itertext())


def test_the_limit_of_a_mixture_of_experts_counts_only_the_experts_that_are_used(tmp_path):
    costs = Costs(write_tiny_model(tmp_path, "mixtral", vocab_size=256, intermediate_size=32), int8=False)
    head, attention, router, expert = 256 * 64, 192 * 64, 16 * 64, 3 * 32 * 64
    work = peers.Work("", None, streams=1, prompt_tokens=1, output_tokens=2)
    # With free arithmetic and a byte a second: two steps, each on 2 of 8 experts in 2 layers, in float32.
    step = 4 * (head + 2 * (attention + router + 2 * expert))
    assert 2 / peers.best_possible(work, costs, (1, math.inf, math.inf)) == pytest.approx(2 * step, rel=0.05)


def test_paced_ranks_give_whole_answers_through_a_real_gateway(monkeypatch, capsys):
    monkeypatch.setattr(gateway, "RANKS", 2)
    monkeypatch.setattr(gateway, "STREAMS", 4)
    with ExitStack() as resources:
        url = gateway.Subjects(resources, router=None).gateway.url
        assert main(["bench", "--url", url, "--requests", "6", "--output-tokens", "40", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["output_tokens"] == 240

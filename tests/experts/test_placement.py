"""Which rank holds which experts, and what `--dry-run` says about that."""

import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp import Config, ExpertService
from fastdeploy_dp.cli.main import main
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.ipc.experts import ExpertSet, ExpertShare


@given(total=st.integers(1, 130), replicas=st.integers(1, 5), nodes=st.integers(1, 6), each=st.integers(1, 6))
def test_shares_are_even_and_copies_are_on_as_many_nodes_as_possible(total, replicas, nodes, each):
    ranks, experts = nodes * each, ExpertSet("", total, replicas)
    shares = [ExpertShare(experts, position, ranks).ids for position in range(ranks)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    on_ranks = Counter(expert for share in shares for expert in set(share))
    assert on_ranks == dict.fromkeys(range(total), min(replicas, ranks))
    by_node = [set().union(*shares[node * each : (node + 1) * each]) for node in range(nodes)]
    on_nodes = Counter(expert for held in by_node for expert in held)
    assert on_nodes == dict.fromkeys(range(total), min(replicas, nodes))


@pytest.fixture
def dry_run(moe_model, tmp_path, capsys):
    """By default on a folder that holds nothing but the config."""
    shutil.copy(moe_model / "config.json", tmp_path)

    def run(*flags, model=tmp_path, code=0):
        usual = "serve", "--dry-run", "--device", "cpu", "--enable-expert-parallel", "--model", model
        assert main(list(map(str, [*usual, *flags]))) == code
        return capsys.readouterr()[bool(code)]

    return run


def test_a_dry_run_shows_the_shares_and_the_groups(dry_run):
    ranks = json.loads(dry_run("--dp", 3, "--json"))["ranks"]
    assert [(rank["group"], rank["experts"]) for rank in ranks] == [(0, 5), (1, 5), (2, 6)]
    assert "0-1,5-7" in dry_run("--dp", 3)
    text = dry_run("--dp", 4, "--nnodes", 2, "--node-rank", 1, "--head", "a:7000", "--expert-port", 7100)
    assert "4-7" in text and "--expert-port: 7100,7101" in text


def test_a_dry_run_needs_no_model_and_a_dense_one_keeps_its_group(dry_run, tiny_model):
    for model in ("nobody/nothing", "/no/such/folder"):
        assert "once its config.json is on disk" in dry_run("--dp", 2, model=model)
    ranks = json.loads(dry_run("--dp", 2, "--json", model=tiny_model))["ranks"]
    assert [(rank["group"], "experts" in rank) for rank in ranks] == [(0, False)] * 2


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dp 2 --expert-replicas 3", "--expert-replicas 3 needs as many ranks"),
        ("--dp 9 --expert-replicas 1", "leave some of 9 ranks without one"),
        ("--dp 2 --device gpu", "over CPU ranks only"),
        ("--dp 2 --head a:7000 --expert-port 65535", "above 65535"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(dry_run, flags, reason):
    assert reason in dry_run(*flags.split(), code=2)


def test_a_rank_without_a_launcher_is_refused(moe_model):
    cfg = Config(model=str(moe_model), dp=2, device="cpu", enable_expert_parallel=True)
    with pytest.raises(ConfigError, match="need a launcher"):
        ExpertService(cfg, 0).start(None, 0)

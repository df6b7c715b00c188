from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.plan import Host, make_plan

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def names(count):
    return tuple(map(str, range(count)))


CPU = Host("node", cores=names(4), core_quota=4, free_memory=64 << 30)
GPU = replace(CPU, accelerators=names(4), paddle_has_gpu=True)


@quick
@given(st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 4), st.integers(1, 8), st.none() | st.integers(1, 8))
def test_every_copy_of_a_large_model_gets_its_devices_and_one_rank_that_serves(tp, pp, nnodes, dp):
    cfg, node = Config(engine="vllm", tp=tp, pp=pp, nnodes=nnodes, dp=dp), replace(GPU, accelerators=names(8))
    try:
        plans = [make_plan(replace(cfg, node_rank=number), node).ranks for number in range(nnodes)]
    except ConfigError:
        fits_on_one = tp * pp <= 8 and (not dp or (dp % nnodes == 0 and dp * tp * pp <= 8 * nnodes))
        fills_the_nodes = dp and dp * tp * pp == 8 * nnodes and (tp * pp) % 8 == 0
        assert not fits_on_one and not fills_the_nodes
        return
    for ranks in plans:
        devices = [device for rank in ranks for device in rank.devices]
        assert len(set(devices)) == len(devices)
    groups = {}
    for rank in (rank for ranks in plans for rank in ranks):
        groups.setdefault(rank.group, []).append(rank)
    assert dp in (None, len(groups))
    for first, *others in groups.values():
        assert sum(len(rank.devices) for rank in (first, *others)) == tp * pp
        assert first.takes_requests and not any(rank.takes_requests for rank in others)


@quick
@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.randoms())
def test_slices_never_overlap_and_never_come_up_short(per_node, tp, nnodes, spare, random):
    width = per_node * tp + spare
    devices = tuple(map(str, random.sample(range(64), width)))
    rdma = random.sample(range(7000, 7100), width)
    queue = random.sample(range(6000, 6100), per_node * nnodes)
    cfg = Config(
        engine="vllm",
        dp=per_node * nnodes,
        tp=tp,
        nnodes=nnodes,
        splitwise_role="prefill",
        scheduler_name="splitwise",
        rdma_comm_ports=rdma,
        pd_comm_port=2400,
        engine_worker_queue_port=queue,
    )
    everywhere = []
    for node in range(nnodes):
        ranks = make_plan(replace(cfg, node_rank=node), replace(GPU, accelerators=devices)).ranks
        assert all(len(rank.devices) == len(rank.rdma_comm_ports) == tp for rank in ranks)
        assert tuple(device for rank in ranks for device in rank.devices) == devices[: per_node * tp]
        assert [port for rank in ranks for port in rank.rdma_comm_ports] == rdma[: per_node * tp]
        assert [rank.pd_comm_port - rank.local_rank for rank in ranks] == [2400] * per_node
        everywhere += ranks
    assert [rank.rank for rank in everywhere] == list(range(cfg.dp))
    assert [rank.engine_worker_queue_port for rank in everywhere] == queue
    assert len({rank.node_id for rank in everywhere}) == cfg.dp


few = st.integers(1, 4)
port_lists = st.just([]) | st.lists(st.integers(7990, 8040), max_size=10)


@quick
@given(
    st.builds(
        Config,
        dp=few | st.just("auto"),
        tp=few,
        nnodes=st.integers(1, 2),
        engine=st.sampled_from(["paddle", "vllm"]),
        share_devices=st.booleans(),
        multi_api_server=st.booleans(),
        splitwise_role=st.sampled_from(["mixed", "decode"]),
        rdma_comm_ports=port_lists,
        pd_comm_port=port_lists,
        cache_queue_port=port_lists,
    ),
    st.sampled_from([CPU, GPU]),
    st.booleans(),
)
def test_any_settings_give_a_sound_plan_or_a_refusal(cfg, host, dry_run):
    try:
        plan = make_plan(cfg, host, dry_run=dry_run)
    except ConfigError:
        return
    assert plan == make_plan(cfg, host, dry_run=dry_run)
    ports = [port for port, _ in plan.named_ports()]
    assert len(set(ports)) == len(ports)
    for rank in plan.ranks:
        assert len(set(rank.devices)) == cfg.tp
        assert rank.rdma_comm_ports is None or len(rank.rdma_comm_ports) == cfg.tp
    if plan.ranks[0].device == "gpu" and not cfg.share_devices:
        assert len({device for rank in plan.ranks for device in rank.devices}) == len(plan.ranks) * cfg.tp


@pytest.mark.parametrize(
    ("host", "given_settings", "count"),
    [
        (CPU, {}, 4),
        (CPU, {"tp": 2}, 2),
        (CPU, {"device_ids": "1,3"}, 2),
        (CPU, {"ports": "8100,8101,8102"}, 3),
        (replace(CPU, core_quota=3), {}, 3),
        (replace(CPU, free_memory=2 << 30), {}, 2),
        (replace(CPU, free_memory=0), {}, 1),
        (replace(GPU, accelerators=names(7)), {}, 7),
        (replace(GPU, accelerators=names(7)), {"device": "cpu"}, 4),
        (replace(GPU, accelerators=names(7)), {"engine": "vllm", "tp": 2}, 3),
    ],
)
def test_auto_follows_the_accelerators_else_the_cores_and_memory(host, given_settings, count):
    assert len(make_plan(Config(**given_settings), host).ranks) == count


def test_shared_devices_wrap_round():
    for cfg, host in [(Config(dp=6), CPU), (Config(dp=6, share_devices=True), GPU)]:
        assert "".join(rank.devices[0] for rank in make_plan(cfg, host).ranks) == "012301"


def test_cpu_ranks_are_pinned_when_they_fill_the_machine_or_the_cores_are_named():
    configs = [Config(dp=4), Config(dp=1, device_ids="2"), Config(dp=2), Config(dp=8)]
    assert [make_plan(cfg, CPU).ranks[0].pinned for cfg in configs] == [True, True, False, False]


def test_gpus_that_paddle_cannot_use_get_a_notice():
    plan = make_plan(Config(), replace(GPU, paddle_has_gpu=False))
    assert plan.ranks[0].device == "cpu"
    assert "paddlepaddle-gpu" in plan.notice


def test_a_mixed_rank_gets_no_transfer_ports():
    (rank,) = make_plan(Config(dp=1, rdma_comm_ports=7100, pd_comm_port=2400), CPU).ranks
    assert (rank.rdma_comm_ports, rank.pd_comm_port) == (None, None)


def test_groups():
    def groups(**given_settings):
        return [rank.group for rank in make_plan(Config(dp=4, **given_settings), CPU).ranks]

    assert groups() == [0, 1, 2, 3]
    assert groups(enable_expert_parallel=True) == [0, 0, 0, 0]
    assert groups(enable_expert_parallel=True, group_size=2) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("given_settings", "ports"),
    [
        ({}, (8000,)),
        ({"api_server_count": 3}, (8000, 8000, 8000)),
        ({"multi_api_server": True}, (8000, 8001)),
        ({"multi_api_server": True, "port": 0}, (0, 0)),
        ({"ports": "9001,9000"}, (9001, 9000)),
    ],
)
def test_api_ports(given_settings, ports):
    assert make_plan(Config(dp=2, **given_settings), CPU).api_ports == ports


@pytest.mark.parametrize(("dp", "cores", "counts"), [(8, 64, [2, 4]), (8, 8, [1, 2]), (64, 128, [8, 8])])
def test_an_external_engine_gets_more_api_servers(dp, cores, counts):
    host = replace(CPU, core_quota=cores)
    plans = [make_plan(Config(dp=dp, engine=engine, device="cpu"), host) for engine in ("paddle", "vllm")]
    assert [len(plan.api_ports) for plan in plans] == counts


SPLIT = {"dp": 3, "splitwise_role": "prefill"}


@pytest.mark.parametrize(
    ("host", "given_settings", "message"),
    [
        (CPU, {"node_rank": 1}, "needs --nnodes of at least 2"),
        (CPU, {"dp": 3, "nnodes": 2}, "do not divide over --nnodes"),
        (CPU, {"nnodes": 1024}, "at most 1024"),
        (CPU, {"dp": 2, "min_ready_ranks": 3}, "above the 2 ranks"),
        (CPU, {"dp": 4, "group_size": 3}, "groups of 3"),
        (CPU, {"tp": 5}, "--tp 5 needs as many cores"),
        (CPU, {"device": "gpu"}, "no GPU is visible"),
        (CPU, {"device_ids": "0,0"}, "names a device twice"),
        (CPU, {"device_ids": "0,9"}, "9 is not among the cores"),
        (GPU, {"device_ids": "0,9"}, "9 is not among the visible accelerators"),
        (GPU, {"dp": 5}, "5 ranks need 5 devices"),
        (GPU, {"tp": 2}, "runs a rank on one GPU"),
        (GPU, {"engine": "vllm", "tp": 8, "share_devices": True}, "--tp 8 needs as many devices"),
        (replace(GPU, paddle_has_gpu=False), {"device": "gpu"}, "cannot use the 4 visible GPUs"),
        (CPU, {"prefill": 1}, "go together"),
        (CPU, {"prefill": 1, "decode": 1, "dp": 3}, "drop --dp"),
        (CPU, {"prefill": 1, "decode": 1, "splitwise_role": "decode"}, "drop --splitwise-role"),
        (CPU, {**SPLIT, "rdma_comm_ports": "7100,7101"}, "--rdma-comm-ports lists 2 of the 3"),
        (CPU, {**SPLIT, "pd_comm_port": "2400,2401"}, "--pd-comm-port lists 2 of the 3"),
        (CPU, {**SPLIT, "pd_comm_port": 65534}, "reaches 65536"),
        (CPU, {**SPLIT, "pd_comm_port": 7999}, "port 8000 is used twice, by --port and --pd-comm-port"),
        (CPU, {"dp": 2, "engine_worker_queue_port": 6100}, "--engine-worker-queue-port lists 1 of the 2"),
        (CPU, {"dp": 2, "cache_queue_port": 6200}, "--cache-queue-port lists 1 of the 2"),
        (CPU, {"dp": 2, "ports": "8100,8100"}, "port 8100 is used twice"),
        (CPU, {"dp": 3, "ports": "8100,8101"}, "2 ports for 3 ranks"),
        (CPU, {"ports": "8100,8101", "api_server_count": 3}, "choose one"),
        (CPU, {"dp": 2, "multi_api_server": True, "port": 65535}, "reaches 65536"),
    ],
)
def test_an_impossible_layout_is_refused(host, given_settings, message):
    with pytest.raises(ConfigError, match=message):
        make_plan(Config(**given_settings), host)


def test_a_dry_run_assumes_enough_accelerators_unless_they_are_listed():
    cfg = Config(engine="vllm", dp=4, tp=8)
    assert make_plan(cfg, CPU, dry_run=True).ranks[3].devices == names(32)[24:]
    with pytest.raises(ConfigError, match="need 32 devices"):
        make_plan(replace(cfg, device_ids=names(8)), CPU, dry_run=True)


def test_a_launcher_may_hold_any_of_the_ranks_or_none():
    cfg = Config(dp=8, tp=2, engine="vllm", head="127.0.0.1:7000", own_ranks=(5, 2))
    ranks = make_plan(cfg, GPU).ranks
    assert [(rank.rank, rank.local_rank, rank.devices) for rank in ranks] == [
        (5, 0, ("0", "1")),
        (2, 1, ("2", "3")),
    ]
    assert make_plan(replace(cfg, own_ranks=(), tp=8), CPU).ranks == ()
    head = make_plan(replace(cfg, own_ranks=()), replace(CPU, core_quota=64))
    assert (len(head.api_ports), head.notice) == (4, None)
    with pytest.raises(ConfigError, match="each rank once"):
        make_plan(replace(cfg, own_ranks=(1, 1)), GPU)


def test_a_rank_knows_how_many_ranks_share_its_gpu():
    plan = make_plan(Config(dp=6, share_devices=True), GPU)
    assert [rank.ranks_on_gpu for rank in plan.ranks] == [2, 2, 1, 1, 2, 2]
    models = [{"model": "a/b", "dp": 4}, {"model": "a/c", "dp": 1}]
    plan = make_plan(Config(models=models, share_devices=True), GPU)
    assert [rank.ranks_on_gpu for rank in plan.ranks] == [2, 1, 1, 1, 2]

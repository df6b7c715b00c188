from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.platforms.ray_capacity import RayNode, ReplicaRequirements


def nodes(*free):
    return [RayNode(f"node{n}", "127.0.0.1", resources) for n, resources in enumerate(free)]


@given(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 8))), st.integers(1, 30), st.integers(1, 4))
def test_capacity_is_what_placing_one_replica_after_another_achieves(sizes, tenths, gpus):
    placed = 0
    for free_tenths, free_gpus in sizes:
        while (free_tenths := free_tenths - tenths) >= 0 and (free_gpus := free_gpus - gpus) >= 0:
            placed += 1
    cluster = nodes(*({"CPU": cpu / 10, "GPU": gpu} for cpu, gpu in sizes))
    assert ReplicaRequirements({"CPU": tenths / 10, "GPU": gpus}, "PACK").capacity(cluster) == placed


def test_a_shortage_names_what_each_node_lacks():
    cluster = nodes({"CPU": 8, "GPU": 3}, {"GPU": 4}, {"CPU": 8, "GPU": 4})
    assert ReplicaRequirements({"CPU": 1, "GPU": 2}, "STRICT_SPREAD").describe_shortage(
        3, cluster
    ).splitlines() == [
        "the cluster has room for 2 of 3 replicas, each with 1 CPU and 2 GPU on one node:",
        "  node node0 at 127.0.0.1 has 8 CPU and 3 GPU free: room for 1, and lacks 1 GPU for one more",
        "  node node1 at 127.0.0.1 has 0 CPU and 4 GPU free: room for 0, and lacks 1 CPU for one more",
        "  node node2 at 127.0.0.1 has 8 CPU and 4 GPU free: room for 1, and STRICT_SPREAD allows no more",
    ]


def test_a_node_may_have_a_name_for_its_address():
    addresses = ["127.0.0.1", "::1", "localhost", "10.0.0.7", "worker-0.ray.svc"]
    assert [ip for ip in addresses if RayNode("node", ip, {}).is_loopback] == addresses[:3]

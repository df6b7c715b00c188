"""The reasons for which a head refuses a worker node. Each message is addressed to the worker's operator."""

from collections.abc import Collection

from fastdeploy_dp.ipc.cluster import NodeLayout
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION


def protocol_refusal(worker: int) -> str | None:
    if worker == PROTOCOL_VERSION:
        return None
    return (
        f"the head speaks protocol {PROTOCOL_VERSION}, but this launcher speaks protocol {worker}; "
        "install the same version of fastdeploy-dp on both"
    )


def layout_refusal(head: NodeLayout, worker: NodeLayout) -> str | None:
    compared = [("--engine", head.engine, worker.engine)]
    if worker.nnodes > 1:
        compared += [
            ("--nnodes", str(head.nnodes), str(worker.nnodes)),
            ("--dp", str(head.planned_ranks), str(worker.planned_ranks)),
            ("--group-size", str(head.group_size), str(worker.group_size)),
        ]
        if head.expert_replicas and worker.expert_replicas:
            compared.append(("--expert-replicas", str(head.expert_replicas), str(worker.expert_replicas)))
    for flag, heads, workers in compared:
        if heads != workers:
            return f"the head has {flag} {heads}, but this launcher has {workers}; give both the same {flag}"
    own = head.numbers or ()
    if stray := [n for n in worker.numbers or () if n in own or n >= head.planned_ranks]:
        return f"the head has no place for a rank {stray[0]}; give both the same --nnodes and --dp"
    return None


def model_refusal(name: str, head: Collection[str], worker: Collection[str]) -> str | None:
    """Compares model versions. During a rolling restart, either side may have two."""
    if set(head) & set(worker):
        return None
    return (
        f"the head serves {name} (weights and length {', '.join(head)}), "
        f"but this launcher has {', '.join(worker)}; "
        "give both the same --model, --revision, --quantization and --max-model-len"
    )

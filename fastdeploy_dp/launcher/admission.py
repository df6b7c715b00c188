"""Why a launcher may not join a head. Pure."""

from collections.abc import Collection

from fastdeploy_dp.ipc.cluster import NodeLayout


def layout_refusal(head: NodeLayout, guest: NodeLayout) -> str | None:
    compared = [("--engine", head.engine, guest.engine)]
    if guest.nnodes > 1:
        compared += [
            ("--nnodes", str(head.nnodes), str(guest.nnodes)),
            ("--dp", str(head.planned_ranks), str(guest.planned_ranks)),
            ("--group-size", str(head.group_size), str(guest.group_size)),
        ]
    for flag, theirs, ours in compared:
        if theirs != ours:
            return f"the head has {flag} {theirs}, but this launcher has {ours}; give both the same {flag}"
    own = head.numbers or ()
    if stray := [n for n in guest.numbers or () if n in own or n >= head.planned_ranks]:
        return f"the head has no place for a rank {stray[0]}; give both the same --nnodes and --dp"
    return None


def model_refusal(name: str, head: Collection[str], guest: Collection[str]) -> str | None:
    """Compares model versions. During a rolling restart either side may have two."""
    if set(head) & set(guest):
        return None
    return (
        f"the head serves {name} (weights and length {', '.join(head)}), "
        f"but this launcher has {', '.join(guest)}; "
        "give both the same --model, --revision and --max-model-len"
    )

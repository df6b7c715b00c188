"""Where one replica of a pool runs, and how to read its log."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_dp.procs.logs import LogReader, log_path


@dataclass(frozen=True)
class Endpoint:
    """One replica's address. `base_url` and `port` never change.

    `node_ip`, `ray_node_id` and `log_path` say where the replica runs now, or where it last ran.
    """

    replica_id: int
    base_url: str
    node_ip: str
    port: int
    model_name: str
    log_path: str
    ray_node_id: str | None


@dataclass(frozen=True)
class ReplicaLocation:
    node_ip: str = ""
    log_path: str = ""
    node_id: str | None = None  # Ray's id of the node
    last_launcher_error: str | None = None  # why its launcher was last lost


def replica_log_path(replica: int, log_dir: object) -> str:
    return str(log_path(Path(str(log_dir)), f"rank {replica}"))


def read_tail(path: str, lines: int) -> str:
    with closing(LogReader(Path(path))) as reader:
        return "".join(f"{line.decode(errors='replace')}\n" for line in deque(reader.new_lines(), lines))

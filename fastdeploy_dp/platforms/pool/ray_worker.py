"""What runs in Ray's worker processes."""

import os
from dataclasses import dataclass

import ray

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, UserError
from fastdeploy_dp.platforms.launcher_process import LauncherProcess
from fastdeploy_dp.platforms.pool.replica import read_tail


@dataclass(frozen=True)
class BundleAssignment:
    """Where Ray has put a replica's bundle."""

    node_id: str
    node_ip: str
    gpus: tuple[str, ...]


def read_assignment() -> BundleAssignment:
    """A task that asks for all of a bundle's GPUs. They stay reserved when it has ended."""
    gpus = tuple(sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu)))  # Ray's order varies
    return BundleAssignment(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpus)


class LauncherActor:
    """The parent of one node's launcher, which ends with it. Each call has a thread, so none holds up `stop`.

    Failures are returned, since Ray would wrap a raised one in a traceback.
    """

    def __init__(self, cfg: Config, env: dict[str, str], node_id: str) -> None:
        self._node_id = node_id
        if os.environ.get("OMP_NUM_THREADS") == "1":
            del os.environ["OMP_NUM_THREADS"]  # Ray's choice for this actor, which does no work itself
        self._launcher = LauncherProcess(cfg, on_output=lambda line: None, env=env)

    def start(self) -> str | UserError:
        """Returns its log folder once it serves."""
        if ray.get_runtime_context().get_node_id() != self._node_id:
            return StartupError("the node was lost while its launcher started")
        try:
            return str(self._launcher.start().log_dir)
        except UserError as error:
            return error

    def wait(self) -> UserError:
        self._launcher.wait()
        return self._launcher.failure()

    def stop(self) -> None:
        self._launcher.stop(drain=False)

    def read_tail(self, path: str, lines: int) -> str:
        return read_tail(path, lines)

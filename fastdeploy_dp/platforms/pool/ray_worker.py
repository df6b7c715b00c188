"""The task and the actor that run in Ray's worker processes."""

import os
from dataclasses import dataclass

import ray

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, UserError
from fastdeploy_dp.platforms.launcher_process import LauncherProcess
from fastdeploy_dp.platforms.pool.replica import read_tail


@dataclass(frozen=True)
class BundleAssignment:
    """The node and the GPUs that Ray has assigned to a replica's bundle."""

    node_id: str
    node_ip: str
    gpus: tuple[str, ...]


def read_assignment() -> BundleAssignment:
    """Runs as a task that requests all GPUs of a bundle. They stay reserved after the task ends."""
    gpus = tuple(sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu)))  # Ray's order varies
    return BundleAssignment(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpus)


class LauncherActor:
    """The parent process of a worker node's launcher. The launcher dies when this actor does.

    Each call runs in its own thread, so that none blocks `stop`. Errors are returned instead of raised,
    because Ray would wrap a raised error in a traceback.
    """

    def __init__(self, cfg: Config, env: dict[str, str], node_id: str) -> None:
        self._node_id = node_id
        if os.environ.get("OMP_NUM_THREADS") == "1":
            # Ray sets this for the actor, which has no CPUs. The ranks must not inherit it.
            del os.environ["OMP_NUM_THREADS"]
        self._launcher = LauncherProcess(cfg, on_output=lambda line: None, env=env)

    def start(self) -> str | UserError:
        """Starts the launcher, and returns its log folder once it serves."""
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

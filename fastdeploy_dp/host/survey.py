"""Reads the cores, memory and accelerators that this process may use."""

import math
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastdeploy_dp.config.devices import Host, device_variable
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.host.paddle_build import paddle_has_gpu

DEVICE_QUERY_TIMEOUT = 15.0
AMD_DRIVER = Path("/dev/kfd")


class Gpus(NamedTuple):
    ids: tuple[str, ...] = ()
    problem: str | None = None  # with its remedy, if there seem to be some that we cannot list


def survey(*, accelerators: bool = True) -> Host:
    cores = sorted(os.sched_getaffinity(0))
    gpus = visible_gpus() if accelerators else Gpus()
    return Host(
        name=socket.gethostname(),
        cores=tuple(map(str, cores)),
        core_quota=min([len(cores), *core_limits(_own_cgroups())]),
        free_memory=free_memory(),
        accelerators=gpus.ids,
        gpu_problem=gpus.problem,
        paddle_has_gpu=paddle_has_gpu(),
    )


def free_memory() -> int:
    import psutil  # a rank that a launcher starts imports this module, but never calls this

    return min([psutil.virtual_memory().available, *memory_left(_own_cgroups())])


def visible_gpus() -> Gpus:
    """Raises StartupError if the driver hangs."""
    if (inherited := os.environ.get(device_variable(os.environ))) is not None:
        ids = (part.strip() for part in inherited.split(","))
        # As in CUDA, an entry that names no device hides those after it.
        return Gpus(tuple(dict.fromkeys(takewhile(lambda each: each not in ("", "-1", "NoDevFiles"), ids))))
    found = _query_gpus(program) if (program := shutil.which("nvidia-smi")) else Gpus()
    if not found.ids and AMD_DRIVER.exists():
        return Gpus((), "this machine has AMD GPUs, which we cannot list; name them in HIP_VISIBLE_DEVICES")
    return found


@cache  # it can take seconds, and both the choice of the engine and the plan need the answer
def _query_gpus(program: str) -> Gpus:
    command = [program, "--query-gpu=index", "--format=csv,noheader"]
    try:
        query = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    except OSError:
        return Gpus()
    try:
        output, _ = query.communicate(timeout=DEVICE_QUERY_TIMEOUT)
    except subprocess.TimeoutExpired:
        # Do not wait for it: a process that is stuck in the driver survives SIGKILL.
        query.kill()
        raise StartupError(
            f"nvidia-smi gave no answer in {DEVICE_QUERY_TIMEOUT:g} s, so a GPU may have hung; "
            "name the working ones in CUDA_VISIBLE_DEVICES, or use --device cpu"
        ) from None
    # If one GPU has fallen off the bus, the query fails but lists the others.
    ids = tuple(line.strip() for line in output.splitlines() if line.strip().isdigit())
    if ids or not query.returncode:
        return Gpus(ids)
    said = output.strip().partition("\n")[0]
    return Gpus(
        (), f"nvidia-smi fails with {said!r:.120}; repair the driver, name the GPUs in CUDA_VISIBLE_DEVICES"
    )


def _own_cgroups() -> list[Path]:
    """This process's cgroups (v1 and v2) and their ancestors, since a limit on any of them applies."""
    folders = []
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        relative = Path(path.lstrip("/"))
        folders += [Path("/sys/fs/cgroup", controllers, part) for part in (relative, *relative.parents)]
    return folders


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []


def core_limits(cgroups: list[Path]) -> Iterator[int]:
    """The CPU quota of each cgroup that has one, rounded up to whole cores."""
    for group in cgroups:
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if words and words[0].isdigit():
            yield math.ceil(int(words[0]) / int(words[1]))


def memory_left(cgroups: list[Path]) -> Iterator[int]:
    """The bytes still available in each cgroup that has a memory limit."""
    for group in cgroups:
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # Leave out the page cache, which the kernel frees when memory is needed.
            yield max(0, int(limit[0]) - stat.get("anon", stat.get("total_rss", 0)) - stat.get("shmem", 0))

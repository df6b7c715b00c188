"""Inspects this machine: its cores, memory and GPUs, the limits on this process, and Paddle's build."""

import math
import os
import re
import resource
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib import util
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastdeploy_dp.config.plan import Host, device_variable
from fastdeploy_dp.errors import StartupError

DEVICE_QUERY_TIMEOUT = 15.0
AMD_DRIVER = Path("/dev/kfd")
OLDEST_PADDLE = (3, 3)  # as in setup.py
# An API server keeps descriptors in reserve: for its own files and helpers, and for each rank's link.
RESERVED_FILES = 64
RESERVED_FILES_PER_RANK = 4
IDLE_CONNECTIONS = 32  # requests may not take this many of its connections, so health probes find room
MAX_CONNECTIONS = 1 << 16  # each costs memory too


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


def _statistics(file: Path) -> dict[str, int]:
    words = _words(file)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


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
            stat = _statistics(group / "memory.stat")
            # Leave out the page cache, which the kernel frees when memory is needed.
            yield max(0, int(limit[0]) - stat.get("anon", stat.get("total_rss", 0)) - stat.get("shmem", 0))


class OomKills:
    """Tells the kernel's out-of-memory killer from other senders of SIGKILL."""

    def __init__(self) -> None:
        self._seen = self._count()

    def has_news(self) -> bool:
        """Whether the kernel has killed any process on this host since the previous call."""
        earlier, self._seen = self._seen, self._count()
        return self._seen > earlier

    @staticmethod
    def _count() -> int:
        return _statistics(Path("/proc/vmstat")).get("oom_kill", 0)


# The limit on open files, which shells commonly keep at 1,024 until a process asks for more.


def take_open_file_limit() -> int:
    """Raises this process's soft limit to its hard limit, at most about a million, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def connection_limit(ranks: int, max_concurrency: int, *, has_external_engine: bool) -> int:
    """How many clients' connections an API server may hold, under this process's limit on open files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = files - RESERVED_FILES - RESERVED_FILES_PER_RANK * ranks
    if has_external_engine:  # a request may also be connected to a prefill and a decode engine
        available //= 3
    return min(max(available, IDLE_CONNECTIONS + 1), max(MAX_CONNECTIONS, 2 * max_concurrency))


# The built-in engine's packages. They are not imported, since that takes seconds.


def _installed(distribution: str) -> str | None:
    """Its version."""
    # Importing importlib.metadata takes longer than the search.
    pattern = f"{distribution.replace('-', '_')}-*.dist-info"
    return next((info.stem.partition("-")[2] for path in sys.path for info in Path(path).glob(pattern)), None)


def paddle_has_gpu() -> bool:
    return _installed("paddlepaddle-gpu") is not None


def check_paddle() -> None:
    """Raises StartupError unless exactly one recent build is installed, and with the CPU's also llvmlite."""
    if _installed("paddlepaddle") and paddle_has_gpu():
        raise StartupError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other's "
            "files; run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install the one you want"
        )
    build = "paddlepaddle-gpu" if paddle_has_gpu() else "paddlepaddle"
    numbers = tuple(map(int, re.findall(r"\d+", version := _installed(build) or "")[:2]))
    if (0, 0) < numbers < OLDEST_PADDLE:  # a build from source calls itself 0.0.0
        raise StartupError(
            f"the built-in engine needs {build} {'.'.join(map(str, OLDEST_PADDLE))} or later, not {version}; "
            "upgrade it by Paddle's installation guide, since PyPI lacks the recent GPU builds"
        )
    needed = {"paddle": "paddlepaddle"} | ({} if paddle_has_gpu() else {"llvmlite": "llvmlite"})
    if missing := [package for module, package in needed.items() if util.find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise StartupError(
            f"the built-in engine is not installed; add it with `{command}`, "
            "or name an external engine, as in --engine vllm"
        )

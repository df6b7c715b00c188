"""The RunPod worker's main sequence: check the machine, start the deployment, take jobs, and drain."""

import asyncio
import json
import os
import signal
import sys
import threading
from typing import Any

from runpod.serverless.modules import rp_fitness
from runpod.serverless.modules.rp_ping import Heartbeat
from runpod.serverless.modules.worker_state import JobsProgress, PingJobMirror

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, OperationError, StartupError
from fastdeploy_dp.host.survey import survey
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.platforms.launcher_process import LauncherProcess
from fastdeploy_dp.platforms.runpod.handler import JobHandler
from fastdeploy_dp.platforms.runpod.job_loop import JobLoop
from fastdeploy_dp.platforms.runpod.settings import RunPodOptions

JOBS_PER_RANK = 64  # unless --max-num-seqs is set
REPORT_TIMEOUT = 10.0  # seconds for interrupted jobs to post their errors
WATCH_INTERVAL = 0.1


def work(cfg: Config, options: RunPodOptions) -> None:
    """Runs in the main thread until a signal stops it. Raises UserError."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while the model loads there is nothing to drain
    if options.test_job is None:
        _check_machine(cfg)
    with LauncherProcess(cfg) as launcher:
        if not launcher.urls:
            raise ConfigError("these flags start a worker node, which has no API for jobs; use `serve` here")
        asyncio.run(_work(launcher, launcher.describe().membership, options))


def _check_machine(cfg: Config) -> None:
    """Runs the SDK's fitness checks and ours.

    On a failure, the SDK tells RunPod and exits with 1 without any cleanup. So this must run before the
    deployment starts.
    """

    def gpu_is_visible() -> None:
        rented = os.environ.get("RUNPOD_GPU_COUNT", "").strip("0 ")
        needed = not cfg.attach and (cfg.device == "gpu" or (cfg.device == "auto" and rented))
        if needed and not survey().accelerators:
            raise StartupError(
                "no GPU is visible; check nvidia-smi and the endpoint's GPUs, or use --device cpu"
            )

    rp_fitness.register_fitness_check(gpu_is_visible)
    asyncio.run(rp_fitness.run_fitness_checks())


async def _work(launcher: LauncherProcess, membership: Membership, options: RunPodOptions) -> None:
    cfg = launcher.cfg
    async with JobHandler(launcher.urls, membership.served[0].names[0], cfg.api_key, options) as handler:
        if options.test_job is not None:
            await _try_job(handler, options.test_job)
            return
        capacity = options.max_jobs or _capacity(cfg, membership)
        jobs = JobLoop(handler.outputs if options.streaming else handler.output, capacity)
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
        _start_heartbeat()
        async with jobs.running():
            _say(f"taking up to {capacity} jobs at once")
            while not signals and launcher.exit_code is None:
                await asyncio.sleep(WATCH_INTERVAL)
            await _drain(jobs, launcher, signals)


async def _drain(jobs: JobLoop, launcher: LauncherProcess, signals: list[int]) -> None:
    """Stops the worker. Raises the launcher's error if the deployment failed.

    As with `serve`, one SIGTERM lets running jobs finish. SIGINT or a second signal stops them at once.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + launcher.cfg.drain_timeout

    def may_finish() -> bool:
        return signals == [signal.SIGTERM] and launcher.exit_code is None and clock() < deadline

    finishing = asyncio.create_task(jobs.finish(take_last=may_finish()))
    if may_finish():
        _say(f"taking no more jobs; draining for up to {launcher.cfg.drain_timeout:g} s")
    while may_finish() and not finishing.done():
        await asyncio.wait([finishing], timeout=WATCH_INTERVAL)
    failed = launcher.exit_code is not None
    await asyncio.to_thread(launcher.stop, drain=False)  # this fails every request that is still open
    await asyncio.wait([finishing], timeout=REPORT_TIMEOUT)
    if failed:
        raise launcher.failure()


async def _try_job(handler: JobHandler, job: dict[str, Any]) -> None:
    """Runs the job of --test-input. The SDK's test mode would report success without running a generator."""
    async for output in handler.outputs(job):
        if isinstance(output, dict) and output.get("error"):
            raise OperationError(f"the job failed: {output['error']}")
        print(json.dumps(output), flush=True)


def _capacity(cfg: Config, membership: Membership) -> int:
    generating = sum(member.role != "prefill" for member in membership.members)
    return min(max(generating, 1) * (cfg.max_num_seqs or JOBS_PER_RANK), cfg.max_concurrency)


def _start_heartbeat() -> None:
    """Sends heartbeats from a thread. The SDK would fork a process, which could outlive a killed worker."""
    if os.environ.get("RUNPOD_WEBHOOK_PING"):
        JobsProgress().set_mirror(jobs_in_progress := PingJobMirror())
        threading.Thread(target=Heartbeat.process_loop, args=[jobs_in_progress], daemon=True).start()


def _say(line: str) -> None:
    print(f"[worker] {line}", file=sys.stderr, flush=True)

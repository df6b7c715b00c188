"""The RunPod worker's main sequence: check the machine, start the deployment, take jobs, and drain."""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import ClientError
from runpod.http_client import AsyncClientSession
from runpod.serverless.modules import rp_fitness
from runpod.serverless.modules.rp_ping import Heartbeat
from runpod.serverless.modules.rp_scale import JobScaler
from runpod.serverless.modules.worker_state import JobsProgress, PingJobMirror

from fastdeploy_dp.client.api import ApiClient
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, OperationError, StartupError
from fastdeploy_dp.host import survey
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.platforms.launcher_process import LauncherProcess
from fastdeploy_dp.platforms.runpod_jobs import JobHandler

JOBS_PER_RANK = 64  # unless --max-num-seqs is set
REPORT_TIMEOUT = 10.0  # seconds for interrupted jobs to post their errors
WATCH_INTERVAL = 0.1
LAST_POLL_TIMEOUT = 2.0
RETRY_INTERVAL = 1.0


@dataclass(frozen=True)
class RunPodOptions:
    streaming: bool
    max_jobs: int | None
    request_timeout: float | None
    test_job: dict[str, Any] | None


class JobLoop:
    """Runs the SDK's job loop, but with our own shutdown.

    The SDK's has no deadline, waits up to 90 s for idle polls, drops a job that the last poll returns, and
    stops listening for cancellations.
    """

    def __init__(self, handler: Callable[..., object], capacity: int) -> None:
        # Keep the capacity constant: after a change, the SDK takes no job until all running ones end.
        config = {"handler": handler, "concurrency_modifier": lambda _: capacity}
        self._sdk = JobScaler({**config, "return_aggregate_stream": True})
        self._sdk_poll, self._sdk.jobs_fetcher = self._sdk.jobs_fetcher, self._poll
        self._taking = True
        self._last_poll_over = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncClientSession() as session:
            parts = self._sdk.get_jobs, self._sdk.run_jobs, self._sdk.monitor_stop_signals
            self._tasks = [asyncio.create_task(part(session)) for part in parts]
            try:
                yield
            finally:
                tasks = [*self._tasks, *self._sdk.jobs_tasks.values()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=LAST_POLL_TIMEOUT)

    async def finish(self, *, take_last: bool) -> None:
        """Stops polling for jobs, and returns when every accepted job has posted its result.

        With `take_last`, a poll in progress gets a moment to complete, because it may already carry a job.
        """
        self._taking = False
        last_poll = asyncio.create_task(self._last_poll_over.wait())
        await asyncio.wait([last_poll], timeout=LAST_POLL_TIMEOUT * take_last)
        last_poll.cancel()
        self._tasks[0].cancel()
        await self._sdk.jobs_queue.join()

    async def _poll(self, session: object, count: int) -> Any:
        if not self._taking:
            self._last_poll_over.set()
            await asyncio.Event().wait()  # block until `finish` cancels the polling task
        try:
            return await self._sdk_poll(session, count)
        except ClientError:
            await asyncio.sleep(RETRY_INTERVAL)  # the SDK would try again at once, and flood the log
            raise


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
    cfg, model = launcher.cfg, membership.served[0].names[0]
    async with ApiClient(launcher.urls, cfg.api_key) as client:
        handler = JobHandler(client, model, options.streaming, options.request_timeout)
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

"""`make test-gpu`: checks on a real NVIDIA GPU what the other tests can only show with stand-ins.

It is a plain script, so that a machine without a network needs few packages to run it.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness.deployment import ROOT, Deployment, is_running

RANK_MIB = 1024  # that each rank holds, besides its CUDA context
NOISE_MIB = 256  # that other programs may take or free meanwhile
LIST_GPUS = """import torch
print("GPUs:", *(torch.cuda.get_device_properties(n).uuid for n in range(torch.cuda.device_count())))"""


class CheckFailed(Exception):
    pass


def require(condition, failure):
    if not condition:
        raise CheckFailed(failure)


def run(command, remedy, env=None):
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CheckFailed(f"cannot run {command[0]} ({error}); {remedy}") from None
    require(done.returncode == 0, f"{command[0]} failed; {remedy}\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def bare(uuid):
    """nvidia-smi writes a prefix that PyTorch does not."""
    return uuid.strip().removeprefix("GPU-")


def visible_gpus(torch_python):
    """Their UUIDs according to PyTorch, in the order of nvidia-smi or of CUDA_VISIBLE_DEVICES."""
    remedy = "set TORCH_PYTHON to a Python that has PyTorch 2.5 or later, built for CUDA"
    output = run([torch_python, "-c", LIST_GPUS], remedy, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ})
    uuids = [bare(uuid) for uuid in output.rpartition("GPUs:")[2].split()]
    require(uuids, f"PyTorch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or {remedy}")
    return uuids


def used_mib(uuids):
    """By device and not by process, since nvidia-smi cannot see processes from inside a container."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    rows = (line.partition(",") for line in run(query, "this check needs NVIDIA's driver").splitlines())
    used = {bare(uuid): mebibytes.strip() for uuid, _, mebibytes in rows}
    for uuid in uuids:
        require(
            used.get(uuid, "").isdigit(),
            f"nvidia-smi does not show the memory of GPU {uuid}; use one without MIG",
        )
    return sum(int(used[uuid]) for uuid in set(uuids))


class GpuCheck:
    """Each `check_` method returns what it saw. They run in this order, and share one deployment."""

    def __init__(self, options, folder):
        self.options = options
        self.gpus = visible_gpus(options.torch_python)
        self.ranks = max(len(self.gpus), 2)  # on a single GPU, two ranks share it
        self.idle_mib = used_mib(self.gpus)
        self.folder = folder
        self.deployment = None
        server = [
            options.torch_python,
            str(Path(__file__).with_name("server.py")),
            "{port}",
            "{rank}",
            str(RANK_MIB),
        ]
        self.flags = ["--engine", "command", "--engine-command", shlex.join(server), "--device", "gpu"]

    def wait_until(self, condition, describe_failure):
        deadline = time.monotonic() + self.options.timeout
        while not condition():
            if time.monotonic() > deadline:
                raise CheckFailed(f"after {self.options.timeout:g} s, {describe_failure()}")
            time.sleep(0.1)

    def wait_for_memory(self, most):
        self.wait_until(
            lambda: used_mib(self.gpus) <= most + NOISE_MIB,
            lambda: f"{used_mib(self.gpus)} MiB of GPU memory are still in use, not {most}",
        )
        return used_mib(self.gpus)

    def ask_every_rank(self):
        """Maps the ranks that answered to their answers. The ranks take turns."""
        with ThreadPoolExecutor(self.ranks) as pool:
            answers = list(pool.map(lambda _: self.deployment.complete(max_tokens=1), range(self.ranks)))
        results = {}
        for answer in answers:
            require(answer.ok, f"a request failed with {answer.status_code}: {answer.text}")
            result = results[int(answer.headers["x-dp-rank"])] = json.loads(
                answer.json()["choices"][0]["text"]
            )
            require(result["sum"] == 1000, f"the GPU's sum of 1000 ones is {result['sum']}")
        return results

    def replace_rank_0(self, harm):
        """Returns the MiB that were freed. The replacement is held back until that has been seen."""
        deployment, before = self.deployment, used_mib(self.gpus)
        restarts, worker = deployment.total("restarts"), psutil.Process(self.ask_every_rank()[0]["worker"])
        deployment.set_fault("hold_start")
        harm()
        self.wait_until(lambda: not is_running(worker), lambda: f"the worker, pid {worker.pid}, still runs")
        freed = before - self.wait_for_memory(before - RANK_MIB)
        deployment.clear_fault("hold_start")
        ranks = deployment.wait_healed(restarts + 1)
        require(deployment.total("restarts") == restarts + 1, f"another rank was restarted too: {ranks}")
        require(0 in self.ask_every_rank(), "the new rank 0 gets no requests")
        return freed

    def check_device_discovery(self):
        command = [sys.executable, ROOT / "launch.py", *self.flags, "--dry-run", "--json"]
        ranks = json.loads(run(command, "this Python needs the supervisor's dependencies"))["ranks"]
        devices = [device for rank in ranks for device in rank["devices"]]
        require(
            len(set(devices)) == len(self.gpus),
            f"the plan has the devices {devices}, but PyTorch sees {self.gpus}",
        )
        return f"--dp auto plans a rank on each of the devices {', '.join(devices)}"

    def check_each_ranks_device(self):
        flags = [*self.flags, "--dp", self.ranks, "--share-devices", "--routing", "round-robin"]
        flags += ["--api-server-count", 1, "--stall-timeout", self.options.stall_timeout]
        env = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "HF_HUB_OFFLINE": "1"}
        self.deployment = Deployment(self.folder / "deployment", "gpu-check", *flags, env=env)
        self.deployment.wait_ready()
        seen = {rank: list(map(bare, result["uuids"])) for rank, result in self.ask_every_rank().items()}
        expected = {rank: [self.gpus[rank % len(self.gpus)]] for rank in range(self.ranks)}
        require(seen == expected, f"ranks see {seen}, not {expected}")
        taken = used_mib(self.gpus) - self.idle_mib
        require(
            taken >= self.ranks * RANK_MIB - NOISE_MIB, f"nvidia-smi shows only {taken} MiB for the ranks"
        )
        return f"each of {self.ranks} ranks sees only its own GPU; together they hold {taken} MiB"

    def check_sigkill_of_a_rank(self):
        freed = self.replace_rank_0(lambda: self.deployment.kill_rank(0))
        return f"{freed} MiB were freed, and it was replaced"

    def check_a_long_kernel(self):
        def get_stuck():
            self.deployment.set_fault("long_kernel.0")
            require(0 not in self.ask_every_rank(), "rank 0 answered, so its kernel did not keep it busy")

        freed = self.replace_rank_0(get_stuck)
        error = self.deployment.ranks()[0]["last_error"]
        require("no progress" in error, f"rank 0 was replaced for another reason: {error}")
        return f"its request moved, {freed} MiB were freed, and it was replaced"

    def check_sigkill_of_the_launcher(self):
        self.deployment.process.kill()
        left = self.deployment.processes
        self.wait_until(lambda: not left(), lambda: f"these processes still run: {left()}")
        used = self.wait_for_memory(self.idle_mib)
        return f"no process is left, and {used} MiB are in use, against {self.idle_mib} before the start"

    def run_all(self):
        try:
            for name in [name for name in vars(GpuCheck) if name.startswith("check_")]:
                print(f"{name.removeprefix('check_').replace('_', ' ')}: ", end="", flush=True)
                print(f"ok; {getattr(self, name)()}", flush=True)
        except BaseException:
            print("FAILED", self.deployment.output[-6000:] if self.deployment else "", sep="\n", flush=True)
            raise
        finally:
            if self.deployment:
                self.deployment.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has CUDA PyTorch")
    parser.add_argument("--stall-timeout", type=float, default=15, help="the deployment's, in seconds")
    parser.add_argument("--timeout", type=float, default=60, help="seconds that a cleanup may take")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            GpuCheck(options, Path(folder)).run_all()
    except CheckFailed as failure:
        sys.exit(f"error: {failure}")
    print("All GPU checks passed.")


if __name__ == "__main__":
    main()

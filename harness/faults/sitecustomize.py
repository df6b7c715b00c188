"""Makes a real rank misbehave on demand. Python loads this file when its folder is on PYTHONPATH.

A fault is on while a file of its name, or of its name and a rank (`freeze.1`), exists in $TEST_FAULTS.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

POISON = [13, 13, 13]


def fault(name, rank):
    """The file's text, or None if the fault is off."""
    for file in (f"{name}.{rank}", name):
        try:
            return Path(os.environ["TEST_FAULTS"], file).read_text()
        except FileNotFoundError:
            pass
    return None


def before_loading(service):
    rank = service.plan.rank
    if fault("setsid_child", rank) is not None:
        subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
    if seconds := fault("lease_seconds", rank):
        from fastdeploy_dp.cache import tiers

        tiers.LEASE_SECONDS = float(seconds)
    if fault("exit_loading", rank) is not None:
        print("the disk is on fire", flush=True)
        os._exit(0)
    if fault("bad_setting", rank) == str(service.cfg.max_num_seqs):
        raise RuntimeError("this setting does not suit me")
    while fault("hang_loading", rank) is not None:
        time.sleep(0.01)


def afflict(engine, service):
    rank, add, step = service.plan.rank, engine.add, engine.step
    furthest = 0

    def add_unless_poison(key, request):
        nonlocal furthest
        if request.prompt == POISON and fault("poison", rank) is not None:
            os._exit(70)
        furthest = len(request.output)
        add(key, request)

    def faulty_step():
        nonlocal furthest
        if fault("freeze", rank) is not None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            time.sleep(600)
        if fault("mute", rank) is not None:
            return []
        # Busy, but producing nothing, from this many output tokens on.
        if service.address and (limit := fault("hold", rank)) is not None and furthest >= int(limit or 0):
            time.sleep(0.005)
            service._beat()
            return []
        if delay := fault("slow", rank):
            time.sleep(float(delay))
        outputs = step()
        furthest = max([furthest, *(output.position + 1 for output in outputs)])
        return outputs

    engine.add, engine.step = add_unless_poison, faulty_step
    return engine


if "TEST_FAULTS" in os.environ and "fastdeploy_dp.service" in sys.orig_argv:
    from fastdeploy_dp.service.expert_service import ExpertService

    boot = ExpertService._boot_engine

    def faulty_boot(service, model):
        before_loading(service)
        return afflict(boot(service, model), service)

    ExpertService._boot_engine = faulty_boot

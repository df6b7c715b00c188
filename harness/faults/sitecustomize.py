"""Makes a real rank misbehave on demand. Python loads this file when its folder is on PYTHONPATH.

A fault is on while a file with its name exists in the folder $TEST_FAULTS. The file `freeze` affects every
rank, and `freeze.1` only rank 1. These faults apply to the built-in engine; external engines have doubles.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

POISON = [13, 13, 13]


def fault(name, rank):
    """The text of the fault's file, or None if the fault is off."""
    for file in (f"{name}.{rank}", name):
        try:
            return Path(os.environ["TEST_FAULTS"], file).read_text()
        except FileNotFoundError:
            pass
    return None


def before_loading(builtin_rank):
    rank = builtin_rank.plan.rank
    if fault("setsid_child", rank) is not None:
        subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
    if fault("exit_loading", rank) is not None:
        print("the disk is on fire", flush=True)
        os._exit(0)
    if fault("bad_setting", rank) == str(builtin_rank.cfg.max_num_seqs):
        raise RuntimeError("this setting does not suit me")
    while fault("hang_loading", rank) is not None:
        time.sleep(0.01)


def with_faults(engine, builtin_rank):
    rank, add, step = builtin_rank.plan.rank, engine.add, engine.step
    longest_output, failing = 0, []

    def add_unless_poison(key, request):
        nonlocal longest_output
        if request.prompt == POISON and fault("poison", rank) is not None:
            os._exit(70)
        if key >= 0 and fault("fail_with_seqs", rank) == str(builtin_rank.cfg.max_num_seqs):
            failing.append(key)
        if seconds := fault("lease_seconds", rank):
            from fastdeploy_dp.cache import tiers

            tiers.LEASE_SECONDS = float(seconds)
        longest_output = len(request.output)
        add(key, request)

    def faulty_step():
        nonlocal longest_output
        if fault("freeze", rank) is not None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            time.sleep(600)
        if failing:
            engine.abort(key := failing.pop())
            return [Output(key, 0, None, "error", failure=Failure("model", "the model has failed on cue"))]
        if fault("mute", rank) is not None:
            return []
        # Once a request has this many output tokens, stay alive but produce no more. The warm-up is exempt.
        if (
            builtin_rank._intake
            and (limit := fault("hold", rank)) is not None
            and longest_output >= int(limit or 0)
        ):
            time.sleep(0.005)
            builtin_rank._send_heartbeat()
            return []
        if delay := fault("slow", rank):
            time.sleep(float(delay))
        outputs = step()
        longest_output = max([longest_output, *(output.position + 1 for output in outputs)])
        return outputs

    def faulty_load(folder):
        if fault("bad_weights", rank) is not None:
            raise StartupError("these weights do not suit me")
        load_weights(folder)

    load_weights = engine.load_weights
    engine.add, engine.step, engine.load_weights = add_unless_poison, faulty_step, faulty_load
    return engine


if "TEST_FAULTS" in os.environ and "fastdeploy_dp.service" in sys.orig_argv:
    from fastdeploy_dp.errors import StartupError
    from fastdeploy_dp.ipc.messages import Failure, Output
    from fastdeploy_dp.service.builtin_rank import BuiltinRank

    load_engine = BuiltinRank._load_engine

    def load_faulty_engine(builtin_rank, model):
        before_loading(builtin_rank)
        return with_faults(load_engine(builtin_rank, model), builtin_rank)

    BuiltinRank._load_engine = load_faulty_engine

if "TEST_RECHECK_SECONDS" in os.environ and "fastdeploy_dp.gateway" in sys.orig_argv:
    from fastdeploy_dp.gateway.dispatch import outliers

    outliers.MAX_RECHECK_SECONDS = float(os.environ["TEST_RECHECK_SECONDS"])

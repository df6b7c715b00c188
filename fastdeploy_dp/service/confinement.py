"""Confines a rank's process to its planned devices."""

import os

from fastdeploy_dp.config.plan import RankPlan


def occupy(plan: RankPlan) -> None:
    """Must run before Paddle is imported, which reads the environment once."""
    if plan.device == "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(plan.devices)
        # nvidia-smi numbers GPUs by bus; CUDA would otherwise put the fastest first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return
    os.environ["OMP_NUM_THREADS"] = str(len(plan.devices))
    if plan.pinned:
        os.sched_setaffinity(0, map(int, plan.devices))

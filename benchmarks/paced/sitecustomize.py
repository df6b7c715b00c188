"""Gives a real launcher paced ranks. Python loads this file when its folder is on PYTHONPATH."""

import os
import sys

if "fastdeploy_dp.service" in sys.orig_argv:
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.paced.rank", sys.orig_argv[-1]])
elif any(word.endswith("launch.py") for word in sys.orig_argv):
    from fastdeploy_dp import cache_sizes

    cache_sizes.RANK_HEAP_BYTES //= 4  # they compute nothing, and 64 of them must be allowed to start

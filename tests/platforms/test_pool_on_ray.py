import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

from harness.deployment import ROOT
from tests.loopback_only import loopback_only
from tests.needs import needs


@pytest.mark.slow
@pytest.mark.alone  # a Ray node gives up starting on a busy machine
@pytest.mark.timeout(900)
def test_the_pool_on_a_ray_cluster():
    """In a process of its own, since Ray must be confined before it is imported."""
    needs(find_spec("ray"), "Ray is not installed")
    with loopback_only() as env:
        suite = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/platforms/ray_suite.py"]
        child = subprocess.Popen(suite, env=env, cwd=ROOT, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            assert child.wait() == 0
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with the cluster

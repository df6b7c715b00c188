"""Two hosts on one machine: network namespaces with a cable between them, and no way out."""

import ctypes
import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager

from tests.needs import needs

CLONE_NEWNET = 0x40000000


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def two_hosts():
    """Yields their names. Their addresses are 10.77.0.1 and 10.77.0.2."""
    needs(os.geteuid() == 0 and shutil.which("ip"), "making network namespaces needs root and iproute2")
    names = [f"fastdeploy-dp-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for step in (f"addr add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {step}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name], check=False)


@contextmanager
def inside(namespace):
    """This thread's new sockets, threads and children are in that namespace."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{namespace}") as away:
        assert setns(away.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), CLONE_NEWNET) == 0

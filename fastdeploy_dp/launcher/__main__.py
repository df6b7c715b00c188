"""The controller's process. Standard input names the two sockets that lead to its parent."""

import asyncio
import atexit
import gc
import json
import signal
import socket
import sys

from fastdeploy_dp.launcher.controller import run_controller

# Slurm and others may signal every process of a job. It is for the parent to say what that means.
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
atexit.register(gc.freeze)  # spares the garbage collections at exit, which the parent waits for
asyncio.run(run_controller(*(socket.socket(fileno=descriptor) for descriptor in json.load(sys.stdin))))

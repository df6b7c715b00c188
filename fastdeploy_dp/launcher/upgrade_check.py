"""Run from the installed version before an upgrade: can it start, read the state, and talk to the ranks?

It gets a Checkpoint on standard input. If all is well, it writes its version to the launcher.
"""

import asyncio
import sys
import time
from importlib import import_module

import msgspec

from fastdeploy_dp.ipc.messages import Greeting
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, LauncherConnection, protocol_of
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.context import Fleet
from fastdeploy_dp.launcher.control_socket import ask_rank
from fastdeploy_dp.launcher.state import Checkpoint
from fastdeploy_dp.procs.interpreter import PackageFiles

GREETING_TIMEOUT = 30.0
# By name, since the launcher's package must not depend on the others.
_ENTRY_POINTS = ("launcher.controller", "gateway.server", "service.expert_service", "cli.main")


async def _can_talk_to_a_rank(fleet: Fleet) -> bool:
    """One is enough, since any of them may die meanwhile."""
    addresses = [member.announcement.address for member in fleet.members if member.announcement]
    context, deadline = ZmqContext(fleet.state.cfg.cluster_secret), time.monotonic() + GREETING_TIMEOUT
    greetings = [
        ask_rank(context, each, None, Greeting, lambda: time.monotonic() > deadline) for each in addresses
    ]
    return not greetings or await next(asyncio.as_completed(greetings)) is not None


def main() -> None:
    launcher, state = LauncherConnection(), sys.stdin.buffer.read()
    if (theirs := protocol_of(state)) != PROTOCOL_VERSION:
        sys.exit(
            f"it speaks protocol {PROTOCOL_VERSION}, and the ranks {theirs}; stop and start to change over"
        )
    for module in _ENTRY_POINTS:
        import_module(f"fastdeploy_dp.{module}")
    checkpoint = msgspec.json.decode(state, type=Checkpoint)
    if not asyncio.run(_can_talk_to_a_rank(Fleet(checkpoint.state))):
        sys.exit(f"no rank answered it in {GREETING_TIMEOUT:g} s")
    launcher.socket.sendall(f"{PackageFiles.read().version}\n".encode())


if __name__ == "__main__":
    main()

"""Commands that a head has a joined launcher run."""

import asyncio
from types import SimpleNamespace

from fastdeploy_dp.ipc.control import Failed, PrepareRelease
from fastdeploy_dp.launcher.control_server import ControlServer
from fastdeploy_dp.launcher.errands import Errands


def test_the_head_hears_of_an_unforeseen_failure():
    async def fail(command, say):
        raise OSError("stale file handle")

    async def run_errand():
        errands.follow({"key": PrepareRelease({})})
        await asyncio.sleep(0)  # the errand's one step
        await errands.end()

    log = []
    server = ControlServer(SimpleNamespace(log=SimpleNamespace(write=log.append)), None, None, "")
    server.operations = SimpleNamespace(run=fail)
    errands = Errands(server.run)
    asyncio.run(run_errand())
    (reply,) = errands.replies["key"]
    assert isinstance(reply, Failed)
    assert "stale file handle" in reply.message
    assert "Traceback" in log[0]

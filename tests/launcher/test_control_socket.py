import asyncio
import socket

from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.control_socket import ControlServer


def test_a_call_that_hangs_ends_when_its_operator_goes():
    async def run():
        began, ended = asyncio.Event(), asyncio.Event()

        async def submit(*_):
            began.set()
            try:
                await asyncio.Future()
            finally:
                ended.set()

        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")  # a free abstract name
        async with await ControlServer(submit).open(listener):
            _, operator = await asyncio.open_unix_connection(listener.getsockname())
            operator.write(control.to_line(control.CallEngines(0, "POST", "/pause")))
            await began.wait()
            operator.close()
            await ended.wait()

    asyncio.run(asyncio.wait_for(run(), 60))

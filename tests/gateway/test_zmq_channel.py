"""The socket to a rank, over a TCP connection that can be cut."""

import asyncio
from contextlib import asynccontextmanager, suppress

from fastdeploy_dp.gateway.dispatch.zmq_channel import ZmqChannel
from fastdeploy_dp.ipc.messages import Abort, Greeting, Load
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.service.rank import RouterSocket


@asynccontextmanager
async def forwarding_to(port):
    """Yields its own port, and the connections that it has made."""
    writers = []

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(4096):
                writer.write(data)

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writers.extend([writer, far_writer])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    yield server.sockets[0].getsockname()[1], writers
    server.close()
    for writer in writers:
        writer.close()


def test_a_connection_that_was_cut_is_greeted_again_and_loses_no_later_message():
    async def serve_until(condition):
        while not condition():
            while received := rank.receive():
                if received[1] is None:
                    rank.send(received[0], Greeting(Load(), []))
                else:
                    at_rank.append(received[1])
            await asyncio.sleep(0.005)

    async def run():
        async with forwarding_to(int(rank.address.rpartition(":")[2])) as (port, connections):
            channel = ZmqChannel(context, f"tcp://127.0.0.1:{port}", at_gateway.append)
            channel.send(Abort(1))  # before there is a connection
            await serve_until(lambda: at_gateway and at_rank)
            for connection in connections:
                connection.transport.abort()
            await serve_until(lambda: len(at_gateway) == 2)
            channel.send(Abort(2))
            await serve_until(lambda: len(at_rank) == 2)
            channel.close()

    context, at_rank, at_gateway = ZmqContext(), [], []
    rank = RouterSocket(context, "tcp://127.0.0.1:*", None)
    asyncio.run(asyncio.wait_for(run(), 60))
    rank.close()
    context.close()
    assert at_rank == [Abort(1), Abort(2)] and at_gateway == [Greeting(Load(), [])] * 2

"""Both ends of a KV transfer over TCP, from one cache manager to another."""

import os
from hmac import compare_digest

import msgspec
import zmq

from fastdeploy_dp.cache.local_transfer import Destination
from fastdeploy_dp.cache.messages import PEER_TIMEOUT, ManagerSetup, PullBlocks, ReadRequest, TransferError
from fastdeploy_dp.ipc.sockets import Frames, ZmqContext

BYTES_PER_READ = 8 << 20


class TcpTransfers:
    """Pulls blocks from peers and, if `setup` has a data socket, lets peers read this rank's `memory`."""

    def __init__(self, setup: ManagerSetup, memory: memoryview) -> None:
        self._token, self._memory = setup.token, memory
        self._zmq_context = ZmqContext(setup.secret)
        if setup.data_address and setup.data_fd is not None:
            data = self._zmq_context.bind(zmq.REP, setup.data_address, {zmq.USE_FD: setup.data_fd})
            self._zmq_context.answer_forever(data, self._serve_read)

    def _serve_read(self, request: list[bytes]) -> Frames:
        read = msgspec.msgpack.decode(request[0], type=ReadRequest)
        if not compare_digest(read.token.encode(), self._token.encode()) or not read.offsets:
            raise ValueError("the read is meant for another rank, or names no blocks")
        return [self._memory[offset : offset + read.length] for offset in read.offsets]

    def pull(self, address: str, pull: PullBlocks, destination: Destination) -> None:
        """Raises TransferError or OSError."""
        length = destination.length
        batch = max(1, BYTES_PER_READ // length)

        def request_batch(start: int) -> None:
            read = ReadRequest(pull.peer.token, pull.offsets[start : start + batch], length)
            source.send(msgspec.msgpack.encode(read))

        try:
            with self._zmq_context.asker(address, PEER_TIMEOUT) as source:
                request_batch(0)
                for start in range(0, len(pull.offsets), batch):
                    frames = source.recv_multipart(copy=False)
                    if start + batch < len(pull.offsets):
                        request_batch(start + batch)  # the next batch travels while this one is written
                    offsets = destination.offsets[start : start + batch]
                    written = [
                        os.pwrite(destination.descriptor, frame.buffer[:length], offset)
                        for frame, offset in zip(frames, offsets, strict=False)
                    ]
                    if written != [length] * len(offsets):
                        raise TransferError(f"{address} refused the read")
        except zmq.Again:
            raise TransferError(f"no answer from {address}") from None

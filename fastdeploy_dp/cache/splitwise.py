"""The splitwise receiver, which fetches KV blocks from a rank that the API server names, on any node.

It asks that rank's receiver where the blocks are, and has its own cache manager pull them. The answer has
their checksums, so the other rank may reuse a block at any time, without waiting for a reader.
"""

from hmac import compare_digest

import msgspec
import zmq
from xxhash import xxh3_64_intdigest

from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import (
    PEER_TIMEOUT,
    BlockQuery,
    BlockReply,
    CopyBlocks,
    Location,
    TransferError,
)
from fastdeploy_dp.cache.store import KvStore, Scope
from fastdeploy_dp.ipc.kv_file import SAMPLE_BYTES
from fastdeploy_dp.ipc.messages import KvPeer
from fastdeploy_dp.ipc.sockets import Frames, Socket, ZmqContext


class SplitwiseReceiver:
    """Answers peers' queries on a thread of its own, because the token loop may be busy with a prefill."""

    def __init__(
        self,
        zmq_context: ZmqContext,
        socket: Socket,
        peer: KvPeer,
        store: KvStore,
        manager: CacheManagerHandle,
    ) -> None:
        self.peer = peer  # how other ranks reach this one
        self._zmq_context = zmq_context
        self._store = store
        self._manager = manager
        zmq_context.answer_forever(socket, self._answer)

    def _answer(self, request: list[bytes]) -> Frames:
        return [msgspec.msgpack.encode(self._look_up(msgspec.msgpack.decode(request[0], type=BlockQuery)))]

    def _look_up(self, query: BlockQuery) -> BlockReply:
        store, scope = self._store, self._store.scope
        if not compare_digest(query.token.encode(), self.peer.token.encode()):
            return BlockReply(refusal="another rank now listens at that address")
        if query.kv_format != store.kv_format:
            return BlockReply(refusal=f"the KV formats differ: ({store.kv_format}) and ({query.kv_format})")
        if not query.hashes:
            return BlockReply([Location(0, xxh3_64_intdigest(store.file.sample.tobytes()))])
        if query.weights != scope.weights.name:
            return BlockReply(refusal="the rank has other weights")
        return BlockReply(store.locate(query.hashes, scope))

    def _query(self, peer: KvPeer, hashes: list[bytes], scope: Scope) -> list[Location]:
        query = BlockQuery(peer.token, self._store.kv_format, scope.weights.name, hashes)
        with self._zmq_context.request_socket(peer.receiver_address, PEER_TIMEOUT) as source:
            try:
                source.send(msgspec.msgpack.encode(query))
                reply = msgspec.msgpack.decode(source.recv(), type=BlockReply)
            except (zmq.ZMQError, msgspec.DecodeError):
                raise TransferError(f"no answer from {peer.receiver_address}") from None
        if reply.refusal:
            raise TransferError(reply.refusal)
        return reply.locations

    def protocols_with(self, peer: KvPeer) -> tuple[str, ...]:
        return tuple(name for name in self.peer.protocols if name in peer.protocols)

    def pull(
        self, peer: KvPeer, hashes: list[bytes], targets: list[int], scope: Scope, limit: float | None
    ) -> list[Location]:
        """Returns the sources of the leading blocks that have arrived. Raises TransferError.

        It stops early if a block takes more than `limit` seconds.
        """
        if not (sources := self._query(peer, hashes, scope)):
            return []
        copy = CopyBlocks(sources, targets, self._store.block_bytes, peer, self.protocols_with(peer), limit)
        return sources[: self._manager.call(copy).copied]

    def check_peer(self, peer: KvPeer) -> str:
        """Makes a test transfer, and returns the name of its protocol. Raises TransferError."""
        sources = self._query(peer, [], self._store.scope)
        reply = self._manager.call(CopyBlocks(sources, [], SAMPLE_BYTES, peer, self.protocols_with(peer)))
        if not reply.copied:
            raise TransferError("the test data arrived corrupted")
        return reply.protocol

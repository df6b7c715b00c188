"""The splitwise receiver, which moves a prompt's KV blocks from a prefill rank to a decode rank.

The prefill rank keeps the blocks under a lease. The decode rank asks where they are, has its cache manager
pull them, and then asks again. If the lease still exists, the blocks cannot have changed during the copy.
The prefill rank can therefore end a lease at any time, without waiting for a reader.
"""

from hmac import compare_digest

import msgspec
import zmq

from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import PEER_TIMEOUT, LeaseQuery, LeaseReply, PullBlocks, TransferError
from fastdeploy_dp.cache.shared_blocks import SharedBlocks
from fastdeploy_dp.ipc.messages import KvPeer, Ticket
from fastdeploy_dp.ipc.sockets import Frames, Socket, ZmqContext


class SplitwiseReceiver:
    """Answers peers' queries on a thread of its own, because the token loop may be busy with a prefill."""

    def __init__(
        self,
        zmq_context: ZmqContext,
        socket: Socket,
        peer: KvPeer,
        shared: SharedBlocks,
        manager: CacheManagerHandle,
    ) -> None:
        self.peer = peer  # how other ranks reach this one
        # By lease number. Remove an entry before releasing its blocks.
        self.leased_blocks: dict[int, list[int]] = {}
        self._zmq_context = zmq_context
        self._shared = shared
        self._manager = manager
        zmq_context.answer_forever(socket, self._answer)

    def _answer(self, request: list[bytes]) -> Frames:
        return [msgspec.msgpack.encode(self._look_up(msgspec.msgpack.decode(request[0], type=LeaseQuery)))]

    def _look_up(self, query: LeaseQuery) -> LeaseReply:
        if not compare_digest(query.token.encode(), self.peer.token.encode()):
            return LeaseReply(refusal="another rank now listens at that address")
        if query.kv_format != self.peer.kv_format:
            return LeaseReply(
                refusal=f"the KV formats differ: ({self.peer.kv_format}) and ({query.kv_format})"
            )
        # The check pattern lies where one more block would be.
        blocks = [self._shared.count] if query.lease is None else self.leased_blocks.get(query.lease)
        if blocks is None:
            return LeaseReply(refusal="the lease has ended")
        return LeaseReply([block * self._shared.block_bytes for block in blocks])

    def pull(self, ticket: Ticket, skip: int, blocks: list[int]) -> str:
        """Fills `blocks` from the ticket's lease, leaving out the lease's first `skip` blocks.

        Waits for the transfer, and returns the name of its protocol. Raises TransferError.
        """
        return self._transfer(ticket.peer, ticket.lease, skip, blocks)

    def check_peer(self, peer: KvPeer) -> str:
        """Like `pull`, but fetches only the peer's check pattern, to learn whether transfers work."""
        return self._transfer(peer, None, 0, [])

    def _transfer(self, peer: KvPeer, lease: int | None, skip: int, blocks: list[int]) -> str:
        with self._zmq_context.request_socket(peer.receiver_address, PEER_TIMEOUT) as source:

            def query_offsets() -> list[int]:
                try:
                    source.send(msgspec.msgpack.encode(LeaseQuery(peer.token, self.peer.kv_format, lease)))
                    reply = msgspec.msgpack.decode(source.recv(), type=LeaseReply)
                except (zmq.ZMQError, msgspec.DecodeError):
                    raise TransferError(f"no answer from {peer.receiver_address}") from None
                if reply.refusal:
                    raise TransferError(reply.refusal)
                return reply.offsets

            offsets = query_offsets()[skip:]
            if len(offsets) != max(len(blocks), 1):
                raise TransferError("the lease does not hold the expected number of blocks")
            protocols = tuple(name for name in self.peer.protocols if name in peer.protocols)
            protocol = self._manager.call(PullBlocks(blocks, peer, offsets, protocols))
            query_offsets()  # raises if the lease ended during the copy
        return protocol

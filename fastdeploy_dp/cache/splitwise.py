"""The splitwise receiver: a rank's end of handing a prompt's KV from a prefill rank to a decode rank.

The decode rank claims a lease, has its cache manager pull the blocks, and claims the lease again. A lease
that is still good then was good throughout, so the source never has to wait for a reader.
"""

from hmac import compare_digest

import msgspec
import zmq

from fastdeploy_dp.cache.commands import PEER_TIMEOUT, Claim, Grant, Pull, TransferError
from fastdeploy_dp.cache.manager_handle import ManagerHandle
from fastdeploy_dp.cache.shared_blocks import SharedBlocks
from fastdeploy_dp.ipc.messages import KvPeer, Ticket
from fastdeploy_dp.ipc.sockets import Frames, Socket, ZmqContext


class SplitwiseReceiver:
    """Answers on `socket` from a thread of its own, since the token loop may be deep in a prefill."""

    def __init__(
        self,
        zmq_context: ZmqContext,
        socket: Socket,
        peer: KvPeer,
        shared: SharedBlocks,
        manager: ManagerHandle,
    ) -> None:
        self.peer = peer  # this rank, as others reach it
        self.offered: dict[int, list[int]] = {}  # blocks by lease; an entry must go before its blocks do
        self._zmq_context = zmq_context
        self._shared = shared
        self._manager = manager
        zmq_context.answer_forever(socket, self._answer)

    def _answer(self, request: list[bytes]) -> Frames:
        return [msgspec.msgpack.encode(self._grant(msgspec.msgpack.decode(request[0], type=Claim)))]

    def _grant(self, claim: Claim) -> Grant:
        if not compare_digest(claim.token.encode(), self.peer.token.encode()):
            return Grant(refusal="another rank listens there now")
        if claim.kv_format != self.peer.kv_format:
            return Grant(refusal=f"its blocks are ({self.peer.kv_format}), not ({claim.kv_format})")
        blocks = [self._shared.count] if claim.lease is None else self.offered.get(claim.lease)
        if blocks is None:
            return Grant(refusal="the lease has ended")
        return Grant([block * self._shared.block_bytes for block in blocks])

    def pull(self, ticket: Ticket, skip: int, blocks: list[int]) -> str:
        """Fills `blocks` from the lease, after its first `skip`. Blocks; raises TransferError."""
        return self._transfer(ticket.peer, ticket.lease, skip, blocks)

    def try_peer(self, peer: KvPeer) -> str:
        """A trial transfer. Returns the protocol that worked. Blocks; raises TransferError."""
        return self._transfer(peer, None, 0, [])

    def _transfer(self, peer: KvPeer, lease: int | None, skip: int, blocks: list[int]) -> str:
        with self._zmq_context.asker(peer.receiver_address, PEER_TIMEOUT) as source:

            def claim() -> list[int]:
                try:
                    source.send(msgspec.msgpack.encode(Claim(peer.token, self.peer.kv_format, lease)))
                    grant = msgspec.msgpack.decode(source.recv(), type=Grant)
                except (zmq.ZMQError, msgspec.DecodeError):
                    raise TransferError(f"no answer from {peer.receiver_address}") from None
                if grant.refusal:
                    raise TransferError(grant.refusal)
                return grant.offsets

            offsets = claim()[skip:]
            if len(offsets) != max(len(blocks), 1):
                raise TransferError("the lease is for another number of tokens")
            protocols = tuple(name for name in self.peer.protocols if name in peer.protocols)
            protocol = self._manager.call(Pull(blocks, peer, offsets, protocols))
            claim()
        return protocol

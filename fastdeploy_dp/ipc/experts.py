"""The messages of expert parallelism: who holds which experts, and the calls between ranks."""

import msgspec


class ExpertSet(msgspec.Struct, frozen=True):
    """A model's experts. Every layer that has experts has `total` of them, and places them alike."""

    version: str  # ranks compute for each other only if this is the same
    total: int
    replicas: int


class ExpertShare(msgspec.Struct, frozen=True):
    """The experts of the rank at `position`, among `ranks` ranks that hold a set between them."""

    of: ExpertSet
    position: int
    ranks: int

    @property
    def ids(self) -> list[int]:
        """All copies are laid end to end, as in 0 1 2 3 0 1 2 3, and cut into one equal piece per rank.

        A node's ranks are consecutive, so they hold no expert twice unless they hold them all.
        """
        total = self.of.total
        slots = total * min(self.of.replicas, self.ranks)
        start, stop = (slots * position // self.ranks for position in (self.position, self.position + 1))
        return sorted(slot % total for slot in range(start, stop))


class ExpertEndpoint(msgspec.Struct, frozen=True, tag=True):
    """From a rank to its launcher, once its experts are loaded: where other ranks can call them."""

    socket_path: str  # for calls from its own node
    ping_address: str  # for pings from its own node
    tcp_address: str | None  # for both, from other nodes


class ExpertPeer(msgspec.Struct, frozen=True):
    """The launcher sends a rank the list of these whenever it changes, the preferred peers first."""

    rank: int
    share: ExpertShare
    endpoint: ExpertEndpoint
    is_local: bool


decode_peers = msgspec.json.Decoder(list[ExpertPeer]).decode


# Between ranks, as MessagePack. The arrays go beside these messages; see experts/transports.py.


class ExpertCall(msgspec.Struct, frozen=True, array_like=True, tag=True):
    id: int
    version: str
    layer: int
    rows: int
    pairs: int  # of a row and an expert


class ExpertAnswer(msgspec.Struct, frozen=True, array_like=True, tag=True):
    id: int
    refusal: str | None = None


class Connected(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """The first message on each TCP connection. A second one means that the open call may have been lost."""


class Ping(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Pong(msgspec.Struct, frozen=True, array_like=True, tag=True):
    has_calls: bool  # that it has yet to answer
    cpu_ns: int  # used so far by the thread that answers calls


decode_request = msgspec.msgpack.Decoder(ExpertCall | Ping).decode
decode_response = msgspec.msgpack.Decoder(ExpertAnswer | Connected | Pong).decode

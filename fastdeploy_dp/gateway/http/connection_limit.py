"""Decides which connections an API server keeps, so that clients cannot use up its descriptors."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from fastdeploy_dp.host.open_files import IDLE_CONNECTIONS

STALLED_UPLOAD_SECONDS = 1.0


class Connection(Protocol):
    @property
    def has_unsent_data(self) -> bool: ...

    def evict(self) -> None:
        """Closes it at once."""


C = TypeVar("C", bound=Connection)


class ConnectionLimit(Generic[C]):
    """A connection is idle until its request's headers have come, and again once it has its response.

    At the limit, a new connection replaces the one that has been idle longest. Requests may not take the last
    IDLE_CONNECTIONS places. So a new client can always connect, to ask for /health or to be told to retry.
    """

    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self.limit = limit
        self._clock = clock
        self.open: set[C] = set()
        self._idle: OrderedDict[C, None] = OrderedDict()  # oldest first
        self._uploading: OrderedDict[C, float] = OrderedDict()  # with the time of its latest data

    def resize(self, limit: int) -> None:
        self.limit = limit
        while len(self.open) > limit:
            # The end of a response may still wait for a slow reader.
            if not (oldest := next((idle for idle in self._idle if not idle.has_unsent_data), None)):
                return
            self._evict(oldest)

    def on_open(self, connection: C) -> None:
        self.open.add(connection)
        self._idle[connection] = None
        self.resize(self.limit)

    def on_request(self, connection: C) -> bool:
        """Whether there is room to serve it. If necessary, a stalled upload makes way."""
        self._idle.pop(connection, None)
        if len(self.open) - len(self._idle) <= self.limit - IDLE_CONNECTIONS:
            return True
        upload, heard = next(iter(self._uploading.items()), (None, 0.0))
        if upload is None or self._clock() - heard < STALLED_UPLOAD_SECONDS:
            return False
        self._evict(upload)
        return True

    def on_partial_body(self, connection: C) -> None:
        if connection in self.open and connection not in self._idle:
            self._uploading[connection] = self._clock()
            self._uploading.move_to_end(connection)

    def on_whole_body(self, connection: C) -> None:
        self._uploading.pop(connection, None)

    def on_idle(self, connection: C) -> None:
        self._uploading.pop(connection, None)
        if connection in self.open:
            self._idle[connection] = None

    def on_close(self, connection: C) -> None:
        self.open.discard(connection)
        self._idle.pop(connection, None)
        self._uploading.pop(connection, None)

    def _evict(self, connection: C) -> None:
        self.on_close(connection)
        connection.evict()

"""A rank's side thread, which answers pings and passes on other nodes' calls and their answers."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zmq

from fastdeploy_dp.ipc.experts import Connected, ExpertCall, Ping, Pong, decode_request
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import Socket

Item = TypeVar("Item")

log = logging.getLogger(__name__)


class Mailbox(Generic[Item]):
    """A queue between two threads, with a descriptor that is readable while it holds something."""

    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def put(self, item: Item) -> None:
        self._items.append(item)
        os.eventfd_write(self.descriptor, 1)

    def take_all(self) -> Iterator[Item]:
        with suppress(BlockingIOError):
            for _ in range(os.eventfd_read(self.descriptor)):
                yield self._items.popleft()


class RemoteCall(NamedTuple):
    caller: bytes
    call: ExpertCall
    payload: memoryview


class Reception:
    """It takes over `router`. The mailboxes need no bound, since each caller has one open call at most."""

    def __init__(self, router: Socket, pong: Callable[[], Pong]) -> None:
        self.calls: Mailbox[RemoteCall] = Mailbox()
        self.replies: Mailbox[list[Any] | None] = Mailbox()  # frames, the caller first; None ends the thread
        self._router, self._pong = router, pong
        self._thread = threading.Thread(target=self._run, name="expert-reception", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router, self.replies.descriptor):
            poller.register(source, zmq.POLLIN)
        with self._router:
            while True:
                if self._router in dict(poller.poll()):
                    self._receive(*self._router.recv_multipart(copy=False))
                for frames in self.replies.take_all():
                    if frames is None:
                        return
                    self._router.send_multipart(frames, copy=False)

    def _receive(self, caller: zmq.Frame, header: zmq.Frame, *payload: zmq.Frame) -> None:
        try:
            request = decode_request(header.bytes) if header.bytes else None
        except msgspec.DecodeError as error:
            log.warning("dropped a malformed expert call: %s", error)
            return
        if request is None:
            self._router.send_multipart([caller, encode(Connected())])
        elif isinstance(request, Ping):
            self._router.send_multipart([caller, encode(self._pong())])
        else:
            self.calls.put(RemoteCall(caller.bytes, request, (payload or [zmq.Frame()])[0].buffer))

    def close(self) -> None:
        self.replies.put(None)
        self._thread.join()
        for mailbox in (self.calls, self.replies):
            os.close(mailbox.descriptor)

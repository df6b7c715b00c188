"""The head's side of joining: takes other launchers' ranks into the membership."""

import asyncio
import os
import socket
import time

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.ipc.control import Failed, Membership, Pulse, decode_membership, to_line
from fastdeploy_dp.ipc.wire import Wire
from fastdeploy_dp.launcher.cluster import REPORT_INTERVAL, SILENCE_LIMIT
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.guests import Guest
from fastdeploy_dp.launcher.node import Node, cancel


class Head:
    def __init__(self, node: Node, fleet: Fleet, wire: Wire, address: str, listener: socket.socket) -> None:
        self._node = node
        self._fleet = fleet
        self._socket = wire.bind(zmq.ROUTER, address, {zmq.USE_FD: os.dup(listener.fileno()), zmq.SNDHWM: 16})
        self.task = node.start_task(self._serve())

    async def stop(self) -> None:
        await cancel(self.task)
        self._socket.close()

    async def _serve(self) -> None:
        channel = zmq.asyncio.Socket.from_socket(self._socket)
        while True:
            if await channel.poll(int(REPORT_INTERVAL * 1000)):
                peer, *frames = await channel.recv_multipart()
                if reply := self._answer(frames):
                    await channel.send_multipart([peer, to_line(reply)])  # dropped if the peer is not reading
            for name, guest in list(self._fleet.guests.items()):
                if guest.silence.look(time.monotonic()) > SILENCE_LIMIT:
                    self._remove(name, "has gone silent")
            await asyncio.sleep(0)  # a busy socket never suspends this task

    def _answer(self, frames: list[bytes]) -> Pulse | Failed | None:
        try:
            label, line = frames
            name, report = label.decode(), decode_membership(line)
        except (ValueError, msgspec.DecodeError):
            return Failed("the head cannot read this launcher's report; run the same version on both", 2)
        ours = {group.release.version for group in self._fleet.groups}
        if not report.members:
            self._remove(name, "has left")
            return None
        if not ours:
            return None  # our own model is still being fetched
        if not ours & report.models.keys():
            self._remove(name, "runs another model")
            return Failed(
                f"the head serves {self._fleet.names[0]} (weights and length {', '.join(ours)}), "
                f"but this launcher has {', '.join(report.models)}; "
                "give both the same --model, --revision and --max-model-len",
                2,
            )
        return self._pulse_for(self._take(name, report))

    def _take(self, name: str, report: Membership) -> Guest:
        guest = self._fleet.guests.get(name)
        if guest is None:
            self._node.log.write(f"launcher {name} joins with {len(report.members)} ranks")
        if guest is None or guest.report.version != report.version:
            guest = self._fleet.guests.setdefault(name, Guest(report))
            guest.report = report
            self._node.changed()
            guest.merged_at = self._fleet.version
        guest.silence.heard(time.monotonic())
        return guest

    def _pulse_for(self, guest: Guest) -> Pulse:
        """What all our API servers together would say to that launcher."""
        pulses = self._fleet.pulses
        current = all(pulse.version >= guest.merged_at for pulse in pulses)
        busy = [own for own, n in guest.numbers.items() if any(n in pulse.busy_ranks for pulse in pulses)]
        return Pulse(guest.report.version if current else -1, len(busy), busy, [])

    def _remove(self, name: str, why: str) -> None:
        if self._fleet.guests.pop(name, None):
            self._node.log.write(f"launcher {name} {why}")
            self._node.changed()

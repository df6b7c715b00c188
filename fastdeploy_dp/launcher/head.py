"""The head's side of joining: takes other launchers' ranks into the membership."""

import asyncio
import os
import socket
import time
from collections import deque

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport, decode_report
from fastdeploy_dp.ipc.control import Failed, GatewayHeartbeat
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.admission import layout_refusal, model_refusal
from fastdeploy_dp.launcher.cluster import REPORT_INTERVAL, SILENCE_LIMIT
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.guests import Guest, label_of
from fastdeploy_dp.launcher.node import Node, cancel

# A launcher that still reports this often after another has asked for its ranks is not that one's dead past.
REPORTS_THAT_PROVE_LIFE = 5
KNOCK_INTERVAL = 1.0


class Head:
    def __init__(
        self, node: Node, fleet: Fleet, wire: ZmqContext, address: str, listener: socket.socket
    ) -> None:
        self._node = node
        self._fleet = fleet
        self._roster = fleet.roster
        self._told: deque[tuple[str, str]] = deque(maxlen=256)  # reports repeat, but the log should not
        self._knocks: dict[tuple[str, str], asyncio.Task[None]] = {}  # by launcher and address
        self._socket = wire.bind(zmq.ROUTER, address, {zmq.USE_FD: os.dup(listener.fileno()), zmq.SNDHWM: 16})
        self.task = node.start_task(self._serve())

    async def stop(self) -> None:
        await asyncio.gather(*map(cancel, [self.task, *self._knocks.values()]))
        self._socket.close()

    async def _serve(self) -> None:
        channel = zmq.asyncio.Socket.from_socket(self._socket)
        while True:
            if await channel.poll(int(REPORT_INTERVAL * 1000)):
                peer, *frames = await channel.recv_multipart()
                # Dropped if the peer is not reading.
                await channel.send_multipart([peer, msgspec.json.encode(self._answer(frames[-1]))])
            for guest in list(self._roster.guests.values()):
                if guest.silence.look(time.monotonic()) > SILENCE_LIMIT:
                    self._keep_out(guest.report, "has gone silent")
            await asyncio.sleep(0)  # a busy socket never suspends this task

    def _answer(self, line: bytes) -> HeadReply | Failed:
        try:
            report = decode_report(line)
        except msgspec.DecodeError:
            return Failed("the head cannot read this launcher's report; run the same version on both", 2)
        if report.farewell is not None:
            self._keep_out(report, f"has left: {report.farewell}" if report.farewell else "has left")
        elif refusal := self._refusal(report):
            self._keep_out(report, f"was refused: {refusal}")
            return Failed(refusal, 2)
        elif self._rival_of(report):
            pass  # the ranks are free once that one has gone silent
        elif report.membership.members and self._fleet.models:
            return self._answer_to(self._take(report))
        else:
            self._keep_out(report, "waits for the model to be fetched")
            for number in report.layout.numbers or ():
                self._roster.vacancies[number].heard = time.monotonic()
        return HeadReply()

    def _rival_of(self, report: WorkerReport) -> Guest | None:
        known = report.name in self._roster.guests
        return None if known else self._roster.holder_of(report.layout.numbers or ())

    def _refusal(self, report: WorkerReport) -> str | None:
        fleet, theirs = self._fleet, report.membership.models
        if refusal := layout_refusal(fleet.layout, report.layout):
            return refusal
        if (rival := self._rival_of(report)) and rival.report.membership.stage != "draining":
            since = rival.rivals.setdefault(report.name, rival.reports)
            if rival.reports - since >= REPORTS_THAT_PROVE_LIFE:
                return (
                    f"launcher {rival.report.name} already runs rank {min(rival.numbers)}; "
                    "give each node its own --node-rank"
                )
        if theirs and not fleet.models and fleet.folder_without_ranks:
            fleet.spare_models = dict.fromkeys(theirs, fleet.folder_without_ranks)
        return model_refusal(fleet.names[0], fleet.models, theirs) if theirs and fleet.models else None

    def _keep_out(self, report: WorkerReport, why: str) -> None:
        if guest := self._roster.guests.get(report.name):
            self._roster.remove(guest)
        elif (report.name, why) in self._told:
            return
        self._told.append((report.name, why))
        self._roster.explain(report, why)
        self._node.log.write(f"{label_of(report)} {why}")
        self._node.changed()

    def _take(self, report: WorkerReport) -> Guest:
        guest = self._roster.guests.get(report.name)
        if guest is None:
            guest, earlier = self._roster.admit(report), None
            self._node.log.write(f"{guest} joins with {len(report.membership.members)} ranks")
        else:
            earlier, guest.report = guest.report, report
        guest.reports += 1
        guest.silence.heard(time.monotonic())
        if earlier is None or earlier.membership.version != report.membership.version:
            self._fleet.adopt_adapters(report.membership.adapters)
            self._merge(guest)
        elif earlier != report:
            self._node.wake()
        for address in guest.addresses:
            key = report.name, address
            if guest.obstacles.get(address, "") is not None and key not in self._knocks:
                self._knocks[key] = asyncio.create_task(self._knock(guest, address))
        return guest

    def _merge(self, guest: Guest) -> None:
        guest.obstacles = {
            address: guest.obstacles[address] for address in guest.addresses & {*guest.obstacles}
        }
        self._node.changed()
        guest.merged_at = self._fleet.version

    async def _knock(self, guest: Guest, address: str) -> None:
        """A firewall may let a launcher report and yet hide its ranks, where requests would hang."""
        where, obstacle = address.removeprefix("tcp://"), None
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(*split_address(where)), SILENCE_LIMIT)
            writer.close()
        except (OSError, ValueError, asyncio.TimeoutError):
            obstacle = (
                f"cannot be reached from the head at {where}; check its --advertise-host, "
                "and open the ports that --dry-run lists"
            )
        if obstacle != guest.obstacles.get(address, ""):
            if obstacle:
                self._node.log.write(f"a rank of {guest} {obstacle}")
            guest.obstacles[address] = obstacle
            self._merge(guest)
        if obstacle:
            await asyncio.sleep(KNOCK_INTERVAL)
        del self._knocks[guest.report.name, address]

    def _answer_to(self, guest: Guest) -> HeadReply:
        fleet, members = self._fleet, self._fleet.members
        numbers = set(guest.numbers.values())
        groups = {member.group for member in members if member.rank in numbers}
        cover = {
            member.announcement.model_version
            for member in members
            if member.announcement and member.state == "ready" and member.group not in groups
        }
        busy_ranks = fleet.busy_ranks
        busy = [own for own, number in guest.numbers.items() if number in busy_ranks]
        needed = sorted({version for pulse in fleet.pulses for version in pulse.models_in_use} - cover)
        current = guest.addresses <= guest.obstacles.keys() and all(
            pulse.version >= guest.merged_at for pulse in fleet.pulses
        )
        return HeadReply(
            GatewayHeartbeat(guest.report.membership.version if current else -1, len(busy), busy, needed),
            has_cover=bool(cover),
            parts=[part for part in (*fleet.parts, *fleet.parts_elsewhere()) if part.group in groups],
            errands=guest.errands,
            adapters=fleet.adapters,
        )

"""Commands that the head has a joined launcher run. They and their replies ride on answers and reports."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.ipc.control import Command, Done, Failed, Progress
from fastdeploy_dp.launcher.guests import Guest, Roster
from fastdeploy_dp.launcher.node import Node, cancel

Say = Callable[[str], None]


async def ask(node: Node, roster: Roster, asked: Guest, command: Command, say: Say) -> str:
    """At the head. Returns what was done. Raises OperationError, at the latest when the guest goes silent."""
    name, key, said = asked.report.name, secrets.token_hex(8), 0
    gone = OperationError(f"{asked} is out of reach; try again when `status` shows its ranks")
    if not (guest := roster.guests.get(name)):  # a launcher that has rejoined has a new record
        raise gone

    def news() -> list[Progress | Done | Failed]:
        return guest.report.replies.get(key, [])[said:]

    guest.errands[key] = command
    try:
        while True:
            await node.until(lambda: news() or roster.guests.get(name) is not guest)
            if not news():
                raise gone
            reply = news()[0]
            said += 1
            if isinstance(reply, Done):
                return reply.text
            if isinstance(reply, Failed):
                raise OperationError(f"{guest}: {reply.message}")
            say(f"{guest}: {reply.text}")
    finally:
        del guest.errands[key]


class Errands:
    """At the joined launcher. An errand goes on if the head is lost."""

    def __init__(self, execute: Callable[[Command, Say], Awaitable[str]]) -> None:
        self.replies: dict[str, list[Progress | Done | Failed]] = {}
        self._execute = execute
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, errands: dict[str, Command]) -> None:
        self.replies = {key: replies for key, replies in self.replies.items() if key in errands}
        for key in errands.keys() - self.replies.keys():
            self.replies[key] = []
            task = asyncio.create_task(self._run(errands[key], self.replies[key]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def end(self) -> None:
        await asyncio.gather(*map(cancel, self._tasks))

    async def _run(self, command: Command, replies: list[Progress | Done | Failed]) -> None:
        try:
            replies.append(Done(await self._execute(command, lambda text: replies.append(Progress(text)))))
        except UserError as error:
            replies.append(Failed(str(error), error.exit_code))

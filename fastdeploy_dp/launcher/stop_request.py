"""Turns signals into a request to stop, which the supervisor's loop acts on."""

import asyncio
import signal

from fastdeploy_dp.launcher.node import Node


class StopRequest:
    """SIGTERM asks for a drain. Ctrl-C, a closed terminal or a second SIGTERM asks to stop now."""

    def __init__(self, node: Node) -> None:
        self.made = self.urgent = False
        self._node = node
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        self.urgent = self.made or number != signal.SIGTERM
        self.made = True
        self._node.wake()

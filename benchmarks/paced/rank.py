"""A rank that speaks the ZMQ protocol, with a step every $PACED_INTERVAL seconds."""

import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import zmq

from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, extend_hashes
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.messages import Generate, Greeting, Load, Output, Step, decode_to_rank, encode
from fastdeploy_dp.ipc.protocol import LauncherConnection
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.ipc.sockets import ZmqContext

KV_BLOCKS = 4096
WORDS = range(1000, 40_000)


@dataclass
class Sequence:
    request: Generate
    tokens: list
    hashes: list = field(default_factory=list)


class PacedRank:
    """Reports the blocks that it would store and evict, since indexing them is part of a gateway's work."""

    def __init__(self, address, weights):
        self._weights = weights
        self._socket = ZmqContext().bind(zmq.ROUTER, address, {zmq.SNDHWM: 0, zmq.RCVHWM: 0})
        self._open = {}

    @property
    def load(self):
        return Load(running=len(self._open))

    def receive_until(self, deadline):
        while self._socket.poll(max(deadline - time.monotonic(), 0) * 1000):
            peer, *frames = self._socket.recv_multipart()
            if not frames[-1]:
                self._socket.send_multipart([peer, encode(Greeting(self.load, [], weights=self._weights))])
            elif isinstance(message := decode_to_rank(frames[-1]), Generate):
                self._open[peer, message.key] = Sequence(message, message.prompt + message.output)
            else:
                self._open.pop((peer, message.key), None)

    def step(self):
        batches, stored, dropped = defaultdict(list), [], []
        for (peer, key), sequence in list(self._open.items()):
            request, tokens, hashes = sequence.request, sequence.tokens, sequence.hashes
            output = Output(key, len(tokens) - len(request.prompt), random.choice(WORDS))
            batches[peer].append(output)
            tokens.append(output.token)
            if len(tokens) // BLOCK_SIZE > (known := len(hashes)):
                extend_hashes(hashes, tokens, request.cache_salt)
                stored += hashes[known:]
            if output.position + 1 == request.sampling.max_tokens:
                output.finish = "length"
                dropped += self._open.pop((peer, key)).hashes
        for peer, outputs in batches.items():
            self._socket.send_multipart([peer, encode(Step(outputs, self.load, stored, dropped))])


def main():
    interval, launcher = float(os.environ["PACED_INTERVAL"]), LauncherConnection()
    launch_spec = launcher.read_launch_spec(RankLaunchSpec)
    plan = launch_spec.plan
    address = f"ipc://{folder_path(launch_spec.suffix)}/rank-{plan.rank}-{launch_spec.incarnation}.sock"
    rank = PacedRank(address, launch_spec.weights)
    length = launch_spec.cfg.max_model_len
    launcher.send(
        Announcement(plan.role, plan.node_id, address, launch_spec.model_version, length, KV_BLOCKS, None)
    )
    slots = np.zeros(plan.local_rank + 1, np.int32)
    IPCSignal(READY_SIGNAL, slots, np.int32, launch_spec.suffix, create=False).value[plan.local_rank] = 1

    next_step = next_beat = time.monotonic() + random.uniform(0, interval)
    while True:
        rank.receive_until(next_step)
        rank.step()
        now = time.monotonic()
        next_step = max(next_step + interval, now)  # a late step is not made up for, so overload shows
        if now >= next_beat:
            next_beat = now + idle_heartbeat_interval(launch_spec.cfg.stall_timeout)
            launcher.send(RankHeartbeat(rank.load, has_served=True))


if __name__ == "__main__":
    main()

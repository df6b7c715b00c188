"""Exchanges in threads of one process, over real sockets, with experts that are easy to check."""

import socket
import threading
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest
import zmq

from fastdeploy_dp.experts import exchange
from fastdeploy_dp.experts.exchange import Liveness
from fastdeploy_dp.experts.server import CallBatcher, ExpertServer
from fastdeploy_dp.ipc.experts import ExpertCall, ExpertPeer, ExpertSet, ExpertShare, Pong
from fastdeploy_dp.ipc.sockets import ZmqContext
from harness.deployment import wait_for

WIDTH, LAYERS = 16, (0, 1, 2, 3)


def expert_outputs(layer, x, rows, experts):
    return (x[rows] * (experts[:, None] + 1) + layer).astype(np.float32)


class Rank:
    def __init__(self, resources, folder, position, version="a"):
        self.share = ExpertShare(ExpertSet(version, 8, 2), position, 4)
        self.passes = []  # the number of pairs in each
        self.before_pass = lambda: None
        self.on_wait = lambda experts: None
        context = ZmqContext("a secret of some length")
        resources.callback(context.close)
        prefix = folder / f"{version}{position}"
        self.server = ExpertServer(version, WIDTH, context, prefix, "tcp://127.0.0.1:*")
        resources.callback(self.server.close)
        self._launcher, theirs = map(resources.enter_context, socket.socketpair())
        batcher = CallBatcher(self.server, self._compute, LAYERS, 4)
        self.exchange = exchange.ExpertExchange(
            self.share, WIDTH, batcher, self.server, context, theirs, lambda experts: self.on_wait(experts)
        )
        resources.callback(self.exchange.close)
        self._resources = resources

    def _compute(self, layer, x, rows, experts):
        if not set(experts.tolist()) <= set(self.share.ids):
            raise ValueError("it is not held here")
        self.before_pass()
        self.passes.append(len(rows))
        return expert_outputs(layer, x, rows, experts)

    def meet(self, others, is_local, share=None):
        peers = [ExpertPeer(r.share.position, share or r.share, r.server.endpoint, is_local) for r in others]
        self._launcher.sendall(msgspec.json.encode(peers) + b"\n")
        self.exchange.serve()
        self.exchange.wait_for_every_expert()
        # Until all are connected, the order of preference does not decide.
        while not all(link.is_responsive for link in self.exchange.listed_holders(peers[0].share.ids[0])):
            self.exchange._wait(None)

    def serve_in_background(self):
        done = threading.Event()

        def run():
            self.server.use_this_thread()
            while not done.is_set():
                zmq.select(self.exchange.wakeups, [], [], 0.02)
                self.exchange.serve()

        (thread := threading.Thread(target=run)).start()
        self._resources.callback(thread.join)
        self._resources.callback(done.set)
        return self

    def check_layer(self, layer=0, rows=3):
        """Each row uses all 8 experts."""
        x = np.random.default_rng(layer).normal(size=(rows, WIDTH)).astype(np.float32)
        experts, out = (
            np.tile(np.arange(8, dtype=np.int32), (rows, 1)),
            np.zeros((rows, 8, WIDTH), np.float32),
        )
        self.exchange.fill(layer, x, experts, out)
        wanted = expert_outputs(layer, x, np.repeat(np.arange(rows), 8), experts.reshape(-1))
        assert np.array_equal(out.reshape(wanted.shape), wanted)


@pytest.fixture
def rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("x")
    with ExitStack() as resources:
        yield lambda *place: Rank(resources, folder, *place)


both_transports = pytest.mark.parametrize("is_local", [True, False], ids=["shared memory", "tcp"])


@both_transports
def test_a_large_layer_goes_in_several_calls(rank, is_local, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_OUTPUT_BYTES", 2 << 20)
    caller, peer = rank(0), rank(1).serve_in_background()
    caller.meet([peer], is_local)
    for rows in (1, 10_000, 2):
        caller.check_layer(rows=rows)
    assert peer.passes == [4, 32_768, 7232, 8]


@both_transports
def test_a_stuck_peers_call_goes_to_another_copy_and_its_late_answer_is_dropped(rank, is_local):
    caller, stuck, other = rank(0), rank(1).serve_in_background(), rank(3).serve_in_background()
    caller.meet([stuck, other], is_local)
    thawed = threading.Event()
    stuck.before_pass = thawed.wait
    caller.check_layer(0)
    caller.check_layer(1)
    thawed.set()
    assert (wait_for(lambda: stuck.passes), other.passes) == ([12], [12, 12])
    caller.meet([stuck], is_local)
    caller.check_layer(2)


@both_transports
@pytest.mark.parametrize("version", ["another model", "a"])
def test_a_peer_with_other_experts_refuses_and_the_caller_goes_on_waiting(rank, is_local, version):
    """As when another process has taken over a peer's port."""
    caller, stranger = rank(0), rank(1 if version != "a" else 2, version).serve_in_background()
    caller.meet([stranger], is_local, share=ExpertShare(caller.share.of, 1, 4))

    def give_up(experts):
        if experts:
            raise TimeoutError(experts)

    caller.on_wait = give_up
    with pytest.raises(TimeoutError, match=r"\[4, 5, 6, 7\]"):
        caller.check_layer()
    assert not stranger.passes


@pytest.mark.parametrize(("rows", "pairs"), [(2**62, 2**62), (1, 2**30), (-1, 1)])
def test_a_call_of_an_impossible_size_is_refused(rank, rows, pairs):
    peer = rank(1).serve_in_background()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(30)
        connection.connect(peer.server.endpoint.socket_path)
        connection.send(msgspec.msgpack.encode(ExpertCall(1, "a", 0, rows, pairs)))
        assert b"a call cannot have" in connection.recv(4096)


def test_a_call_for_the_same_layer_shares_the_ranks_own_pass(rank):
    first, second = rank(0), rank(1)
    first.meet([second], True)
    second.meet([first], True)
    first.exchange.serve()

    def step_then_serve():
        """As a token loop does. Its answer can come before it has looked at the other rank's call."""
        first.check_layer()
        first.exchange.serve()

    sent = threading.Event()
    first.before_pass = sent.set
    (thread := threading.Thread(target=step_then_serve)).start()
    sent.wait()
    second.check_layer()
    thread.join()
    assert (first.passes, second.passes) == ([12, 12], [24])


def test_only_a_peer_without_progress_is_silent():
    def is_silent_after_a_minute(pong_at):
        peer = Liveness()
        peer.on_call(0)
        for tick in range(6000):
            if peer.check(tick / 100) and (pong := pong_at(tick)):
                peer.on_pong(pong)
            if peer.is_silent:
                assert tick <= 30
                return True
        return False

    assert not is_silent_after_a_minute(lambda tick: Pong(True, tick))  # a long prefill
    assert not is_silent_after_a_minute(lambda tick: Pong(False, 7))  # the call is still on its way
    assert is_silent_after_a_minute(lambda tick: Pong(True, 7))
    assert is_silent_after_a_minute(lambda tick: None)


def test_a_caller_that_was_busy_itself_does_not_blame_its_peer():
    peer = Liveness()
    peer.on_call(0)
    assert peer.check(60) and not peer.is_silent

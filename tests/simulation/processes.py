"""Fake ranks, and fake API servers around the real dispatcher and the real built-in backend."""

import itertools
from collections import defaultdict

import numpy as np

from fastdeploy_dp.experts.placement import share_of
from fastdeploy_dp.gateway.builtin.backend import BuiltinBackend, SequenceJob
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Binding
from fastdeploy_dp.gateway.dispatch.shares import Shares
from fastdeploy_dp.ipc import messages
from fastdeploy_dp.ipc.control import Announcement, GatewayHeartbeat, RankHeartbeat
from fastdeploy_dp.ipc.counters import GAUGES, SHARE_GAUGES, WIDTH, Column, ShareColumn, SharedCounters
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.weights import HasWeights
from fastdeploy_dp.launcher import events, parent_link
from tests.simulation.timeline import Pipe

STEP = 0.25
PROBE = [0]  # its prompt; a slow rank gets one from time to time
KEY_NAMES = "a", "b", "c"
_pids = itertools.count(100)


def true_token(weights, prompt, position):
    return hash((int.from_bytes(weights.encode(), "big"), prompt[0], position)) % 1_000_000


class FakeProcess:
    def __init__(self, launcher, key):
        self.launcher, self.key = launcher, key
        self.world, self.timeline = launcher.world, launcher.world.timeline
        self.alive, self.frozen = True, False
        self._to_launcher = Pipe(self.timeline)
        self.pid = next(_pids)
        self.started_at = self.timeline.now
        self.tell(parent_link.Spawned(key, self.pid))

    @property
    def runs(self):
        return self.alive and not self.frozen

    def tell(self, event):
        self._to_launcher.send(self.launcher.post, event)

    def die(self, how="was killed by SIGKILL"):
        if self.alive:
            self.alive = False
            self.tell(parent_link.Exited(self.key, how, killed="SIGKILL" in how))
            self.tell(parent_link.Gone(self.key, "the end of its log"))

    def stop(self, grace):
        self.timeline.after(grace if self.frozen and grace else 0.05, self.die, "exited with code 0")


class FakeRank(FakeProcess):
    def __init__(self, launcher, key, plan, release, incarnation):
        super().__init__(launcher, key)
        self.plan, self.release = plan, release
        self.address = f"{launcher.name}/{plan.rank}/{incarnation}"
        self.sequences = {}  # by channel and key: the request, and the position of its next token
        self.leases = set()
        self.weights = release.weights_at_start  # what it says that it has
        self._is_loading = False
        self.tensors = release.weights.id  # what it computes with
        self._channels, self._load_sent = {}, messages.Load()
        self.slowdown = 1
        self.batch_size = release.rank_cfg.max_num_seqs or 64
        self.is_loaded = self._is_stepping = self._has_served = False
        self.world.ranks_by_address[self.address] = self
        self.timeline.after(self.world.load_seconds * self.timeline.chance.uniform(0.1, 1.0), self._load)

    def _load(self):
        if self.runs and self.world.fails_to_start(self):
            self.die("exited with code 1")
        elif self.runs:
            self.timeline.every(1.0, self._send_heartbeat)
            if self.release.experts:
                self.tell(events.ProcessSent(self.key, ExpertEndpoint(self.address, "", None)))
            if self._warm_up():
                self.timeline.every(STEP, self._warm_up)

    @property
    def has_every_expert(self):
        if not (experts := self.release.experts):
            return True
        held = set(share_of(experts, self.plan).ids)
        for peer in self.launcher.fleet.expert_peers.get(self.key.index, ()):
            other = self.world.ranks_by_address[peer.endpoint.socket_path]
            assert other.release.experts == experts, "it would compute with another model's experts"
            if other.runs and (peer.is_local or not (self.launcher.is_cut_off or other.launcher.is_cut_off)):
                held.update(share_of(experts, other.plan).ids)
        return len(held) == experts.total

    def _warm_up(self):
        """Returns whether it has to try again."""
        if self.runs and self.has_every_expert:
            self.tell(events.ProcessSent(self.key, self._announcement()))
            self.tell(events.RankSignalled(self.key))
            self.is_loaded = True
        return self.runs and not self.is_loaded

    def _announcement(self):
        plan, peer = self.plan, messages.KvPeer(self.address, self.plan.node_id, (), "", None, "")
        room = {"max_sequences": self.batch_size} if self.world.ranks_announce_room else {}
        room["kv_tokens"] = self.world.kv_tokens
        return Announcement(plan.role, plan.node_id, self.address, self.release.version, 99, 9, peer, **room)

    def _send_heartbeat(self):
        if self.runs:
            self.tell(events.ProcessSent(self.key, RankHeartbeat(messages.Load(), self._has_served)))
        return self.runs

    def receive(self, channel, message):
        if not self.runs:
            return
        match message:
            case None:
                self._channels[channel] = None
                channel.reply(messages.Greeting(messages.Load(), [], weights=self.weights))
            case messages.Generate():
                self._begin(channel, message.key, message, len(message.output))
            case messages.Abort():
                self.sequences.pop((channel, message.key), None)
                self.leases.discard((channel, message.key))
            case messages.CheckTransfer():
                channel.reply(messages.TransferChecked(message.source.token, True, "ipc"))

    def load(self, order, answer):
        """A checkpoint named "bad" fails everywhere, and one named "bad_on_one" on rank 1."""

        def finish():
            error, self._is_loading = None, False
            if order.weights.name == "bad" or (order.weights.name == "bad_on_one" and self.plan.rank == 1):
                error, self.weights = "it is bad", earlier
            else:
                self.weights = order.weights.id
                self.tensors = order.weights.id if order.folder else self.tensors
            for channel in self._channels if self.runs else ():
                channel.reply(HasWeights(self.weights, error))
            if self.runs:
                answer(HasWeights(self.weights, error))

        if self.runs and self._is_loading:  # like a real rank, it takes one order at a time
            self.timeline.after(0.1, self.load, order, answer)
        elif self.runs and self.weights == order.weights.id:
            answer(HasWeights(self.weights))
        elif self.runs:
            earlier, self.weights, self._is_loading = self.weights, "", True
            self.sequences, self.leases = {}, set()
            for channel in self._channels:
                channel.reply(HasWeights(""))
            self.timeline.after(0.3, finish)

    def disconnect(self, channel):
        self._channels.pop(channel, None)
        self.sequences = {owner: state for owner, state in self.sequences.items() if owner[0] is not channel}
        self.leases = {owner for owner in self.leases if owner[0] is not channel}

    def _begin(self, channel, key, request, position):
        self.sequences[channel, key] = request, position
        if not self._is_stepping:
            self._is_stepping = True
            self.timeline.every(STEP * self.slowdown, self._step)

    def _step(self):
        if self.runs and self.has_every_expert:
            self._step_sequences()
        self._is_stepping = self.runs and bool(self.sequences)
        return self._is_stepping

    def _is_poisoned(self, channel, request, position):
        """If so, it has crashed."""
        if self.world.poison.get(request.prompt[0]) != position:
            return False
        self.world.poison_crashes[request.prompt[0]] += 1
        for (other, _), (bystander, _) in self.sequences.items():
            self.world.foreign_poison_crashes[bystander.prompt[0]] += other.launcher is not channel.launcher
        self.die("was killed by SIGSEGV")
        return True

    def _step_sequences(self):
        batches = defaultdict(list)
        for (channel, key), (request, position) in list(self.sequences.items())[: self.batch_size]:
            if self._is_poisoned(channel, request, position):
                return
            output = messages.Output(key, position, true_token(self.tensors, request.prompt, position))
            self.sequences[channel, key] = request, position + 1
            if position + 1 == request.sampling.max_tokens:
                output.finish = "length"
            elif request.hand_off:
                output.is_handed_off = True
                self.leases.add((channel, key))
            if output.finish or request.hand_off:
                del self.sequences[channel, key]
            batches[channel].append(output)
            self._has_served = True
        running = min(len(self.sequences), self.batch_size)
        load, earlier = messages.Load(running, len(self.sequences) - running), self._load_sent
        self._load_sent = load
        for channel in self._channels if load.waiting or earlier.waiting else batches:
            channel.reply(messages.Step(batches[channel], load))


class FakeChannel:
    """Like TCP, it holds its messages back during a partition."""

    def __init__(self, server, address, on_message):
        self._server, self._on_message, self.launcher = server, on_message, server.launcher
        self.rank = server.world.ranks_by_address[address]
        self._out, self._back = Pipe(server.timeline), Pipe(server.timeline)
        self._is_open = True
        self.send(None)

    def is_connected(self):
        return self.rank.alive and not self._far_end.is_cut_off

    @property
    def _far_end(self):
        """The launcher whose partition would hold our messages back."""
        own, theirs = self._server.launcher, self.rank.launcher
        return self._server.world.head if own is theirs else own if own.is_cut_off else theirs

    def send(self, message):
        if isinstance(message, messages.Generate):
            message = messages.decode_to_rank(messages.encode(message))  # its output list goes on growing
        self._out.send(self._far_end.when_connected, self.rank.receive, self, message)

    def reply(self, message):
        self._back.send(self._far_end.when_connected, self._deliver, message)

    def _deliver(self, message):
        if self._is_open and self._server.runs:
            self._on_message(message)

    def close(self):
        self._is_open = False
        self._out.send(self._far_end.when_connected, self.rank.disconnect, self)


class Client:
    """One request, and all that its client has seen."""

    def __init__(self, server, number, max_tokens, job_fields):
        self.server = server
        self.job_fields = job_fields or {"key_name": KEY_NAMES[number % 3], "is_flex": number % 7 == 0}
        self.first_token_at = None
        self.prompt, self.max_tokens = self.job_fields.pop("prompt", [number] * 80), max_tokens
        self.model = self.job_fields.pop("model", number)
        self.version = self.job = None
        self.protection, self.last_rank = "continue", None  # these are for external engines
        self.began_at, self.ended_at = server.timeline.now, None
        self.tokens, self.endings = [], []
        self.binding, self.weights = Binding(), []  # for each token, those that its API server names
        self.was_kept = False

    def on_output(self, job, output):
        assert not self.endings, "a token came after the end"
        if output.finish == "abort":
            return self.on_abort(job)
        self.tokens.append(output.token)
        self.weights.append(self.binding.weights.id)
        self.first_token_at = self.first_token_at or self.server.timeline.now
        if output.finish:
            self.end("complete")
        return output.finish

    def on_events(self, events):
        assert not self.endings, "a token came after the end"
        self.tokens += map(int, events.split())
        self.weights += [self.binding.weights.id] * len(events.split())

    def on_abort(self, job):
        self.end("aborted")

    def start_over(self):
        self.tokens, self.weights = [], []

    def on_end(self, ending, output_tokens):
        if ending.whole:
            self.on_events(ending.whole.body)
        assert output_tokens == len(self.tokens)
        self.end("complete")

    def on_failure(self, error):
        self.server.world.on_failure(self, error)
        self.end(str(error))

    def disconnect(self):
        if self.server.runs and not self.endings:
            if self.job:
                self.server.dispatcher.finish(self.job, Column.ENDED_ABORT)
            self.end("disconnected")

    def end(self, how):
        self.endings.append(how)
        self.ended_at = self.server.timeline.now
        self.server.clients.pop(self, None)


class FakeApiServer(FakeProcess):
    backend_class = BuiltinBackend

    def __init__(self, launcher, key):
        super().__init__(launcher, key)
        self.counters = SharedCounters(launcher.counters, key.index)
        shares = Shares(launcher.shares, key.index)
        self.dispatcher = Dispatcher(
            launcher.cfg, self.counters, shares, self._backend, self._connect, self._now, self._call_later
        )
        self.membership = None
        self.clients = {}
        self._from_launcher = Pipe(self.timeline)
        self._last_heartbeat = None, 0.0
        self.timeline.every(STEP, self._tick)

    def _backend(self, dispatcher, version):
        model = next(model.key for model in self.membership.served if version in model.versions)
        return self.backend_class(dispatcher, self.launcher.cfg, model)

    def _call_later(self, seconds, action):
        """Its polls are as much slower than real ones as its steps are."""
        self.timeline.after(10 * seconds, lambda: self.runs and action())

    def _now(self):
        return self.timeline.now

    def _connect(self, address, on_message):
        return FakeChannel(self, address, on_message)

    def publish(self, membership):
        self._from_launcher.send(self._follow, membership)

    def _follow(self, membership):
        if self.runs:
            self.membership = membership
            models = [model.key for model in membership.served]
            self.dispatcher.shares.follow(models, KEY_NAMES, self.launcher.cfg.key_weights)
            for client in self.clients:
                pauses = {model.pause for model in membership.served if client.version in model.versions}
                client.was_kept |= "keep" in pauses
            self.dispatcher.follow(membership)
            self._tick()

    def accept(self, client):
        self.clients[client] = None
        self._bind(client)

    def _bind(self, client):
        """As `Gateway.handler_for` does."""
        models = [model for model in self.membership.served if model.versions and not model.is_leaving]
        if models:
            model = models[client.model % len(models)]
            client.version = model.default_version or self.dispatcher.least_busy_version(model.versions, None)
        if client.version:
            client.job = self._job_for(client)
            self.dispatcher.scheduler.submit(client.job)

    def _job_for(self, client):
        sampling = messages.Sampling(client.max_tokens)
        return SequenceJob(
            client,
            0,
            client.prompt,
            sampling,
            "",
            version=client.version,
            arrived=self._now(),
            binding=client.binding,
            **client.job_fields,
        )

    def _tick(self):
        if self.runs and self.membership:
            for client in [client for client in self.clients if not client.job]:
                self._bind(client)
            self.dispatcher.tick()
            if self.membership.retiring_row == self.key.index and not self.clients:
                self.die("exited with code 0")
                return False
            in_use = sorted({client.version for client in self.clients if client.version})
            busy = self.dispatcher.busy_ranks()
            used = (
                m for m in self.membership.served if m.min_dp is not None and set(m.versions) & set(in_use)
            )
            demand = {model.key: self.dispatcher.scheduler.demand(model.key) for model in used}
            in_use += sorted(self.dispatcher.weights_in_use())
            regressions = self.dispatcher.comparison.regressions()
            heartbeat = GatewayHeartbeat(
                self.membership.version, len(self.clients), busy, in_use, True, demand, regressions
            )
            if heartbeat != self._last_heartbeat[0] or self._now() >= self._last_heartbeat[1] + 1:
                self._last_heartbeat = heartbeat, self._now()
                self.tell(events.ProcessSent(self.key, heartbeat))
        return self.runs

    def die(self, how="was killed by SIGKILL"):
        if not self.alive:
            return  # its row of counters may be another server's by now
        for link in self.dispatcher.links.values():
            link.channel.close()
        for client in list(self.clients):
            client.end("its API server has gone")
        self.launcher.counters[self.key.index, :, GAUGES] = 0
        self.launcher.shares[self.key.index, ..., SHARE_GAUGES] = 0
        super().die(how)


def new_counters(servers):
    return np.zeros((servers, 128, WIDTH))


def new_shares(servers):
    return np.zeros((servers, 32, 2, len(ShareColumn)))

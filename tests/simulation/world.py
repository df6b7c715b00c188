"""A whole deployment without I/O: real controllers and dispatchers, with fake processes and a fake clock."""

import itertools
import signal
from collections import Counter, defaultdict
from functools import cache, partial

import msgspec

from fastdeploy_dp import Config
from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.config.sources import LoadedConfig, Sources
from fastdeploy_dp.ipc.control import Failed, Progress, Reload, Upgrade
from fastdeploy_dp.ipc.experts import ExpertSet
from fastdeploy_dp.ipc.messages import EngineAnswer
from fastdeploy_dp.launcher import events, parent_link
from fastdeploy_dp.launcher.changes import apply_changes
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.controller import TICK
from fastdeploy_dp.launcher.head import reply_to
from fastdeploy_dp.launcher.network import layout_of
from fastdeploy_dp.launcher.parent_link import ProcessKey
from fastdeploy_dp.launcher.release import Release, Resize
from fastdeploy_dp.launcher.state import Node, State, initial_state
from fastdeploy_dp.launcher.step import step
from fastdeploy_dp.launcher.worker import make_report
from tests.simulation.engines import FakeEngine, FakeProxyServer
from tests.simulation.processes import Client, FakeApiServer, FakeRank, new_counters, new_shares
from tests.simulation.timeline import Pipe, Timeline

HOST = Host("host", tuple(map(str, range(128))), 128, 1 << 40, (), False)
SETTINGS = {"device": "cpu", "stall_timeout": 3, "startup_timeout": 8, "retry_interval": 2}
NODES = {"head": "head:7000", "nnodes": 2}
JOINS = {"dp": 1, "head": "head:7000"}
EXPERTS = {"enable_expert_parallel": True}
VLLM = {"engine": "vllm", "admin_port": 0}
FASTDEPLOY_ROLES = {"engine": "fastdeploy", "prefill": 2, "decode": 2}
ON_ONE_DEVICE = {"min_dp": 0, "device_ids": "0", "idle_timeout": 5}
# The settings of each launcher. The first is the head.
LAYOUTS = {
    "one rank": [{"dp": 1}],
    "three ranks": [{"dp": 3, "api_server_count": 2}],
    "two groups": [{"dp": 4, "group_size": 2, "start_concurrency": 1}],
    "prefill and decode": [{"prefill": 1, "decode": 2}],
    "a worker joins": [JOINS | {"dp": 2}, JOINS],
    "two nodes": [{"dp": 2, **NODES, "node_rank": node} for node in (0, 1)],
    "a group spans nodes": [{"dp": 6, "group_size": 2, **NODES, "node_rank": node} for node in (0, 1)],
    "every node serves": [JOINS | {"serve_api": True}] * 3,
    "two models": [{"models": [{"model": "old", "dp": 2}, {"model": "second"}]}],
    "two copies of experts": [{"dp": 4, **EXPERTS, "start_concurrency": 1}],
    "one copy of experts": [{"dp": 2, **EXPERTS, "expert_replicas": 1}],
    "experts on two nodes": [{"dp": 4, **EXPERTS, **NODES, "node_rank": node} for node in (0, 1)],
    "one engine": [{"dp": 1, "engine": "vllm"}],
    "three engines": [{"dp": 3, "api_server_count": 2, **VLLM}],
    "an engine and an API on each node": [JOINS | {"serve_api": True, **VLLM}] * 2,
    "vLLM's roles": [{"prefill": 1, "decode": 2, "min_prefill_tokens": 1, **VLLM}],
    "FastDeploy's roles": [FASTDEPLOY_ROLES],
    "FastDeploy's roles over RDMA": [FASTDEPLOY_ROLES | {"cache_transfer_protocol": "rdma"}],
    "little room": [{"dp": 2, "api_server_count": 2, "max_num_seqs": 2}],
    "engines with little room": [{"dp": 2, "api_server_count": 2, "max_num_seqs": 2, **VLLM}],
    "ranks follow the load": [{"dp": 3, "min_dp": 1, "max_num_seqs": 2, "idle_timeout": 2}],
    "an engine loads on demand": [{"dp": 2, "min_dp": 0, "idle_timeout": 1, "api_server_count": 2, **VLLM}],
    "two models take turns": [{"models": [{"model": "old"}, {"model": "second"}], **ON_ONE_DEVICE}],
    "engines that restart for new weights": [{"dp": 3, "api_server_count": 2, "engine": "vllm"}],
    "64 ranks": [{"dp": 64, "api_server_count": 1}],
}


CONNECTION_CLOSED = Failed("the controller was replaced")


@cache
def _node(layout, index, changes=()):
    cfg = Config(**{"model": "old", **SETTINGS, **LAYOUTS[layout][index], **dict(changes)})
    plan = make_plan(cfg, HOST)
    ports = plan.api_ports if cfg.serve_api or not index else ()
    return Node(f"node{index}", HOST, plan, layout_of(cfg, plan), index > 0, ports), cfg


def _loaded(cfg):
    return LoadedConfig(Sources(), cfg)


class FakeLauncher:
    """What the Controller is in a real process."""

    def __init__(self, world, node, cfg, saved_spec=None):
        self.world, self.name, self.cfg = world, node.name, cfg
        self.context = Context(initial_state(node, "1", cfg, Credentials(), _loaded(cfg), world.timeline.now))
        if saved_spec:
            saved_spec.restore(self.state)
        self.counters = new_counters(len(node.api_ports) + 1)
        self.shares = new_shares(len(node.api_ports) + 1)
        self.processes = {}
        self.answers = defaultdict(list)
        self.membership = None
        self.ticks = 0
        self.is_cut_off = self.is_gone = False
        self._held_back = []
        self._timeline, self._is_tick_due = world.timeline, False
        self._tick()
        self._timeline.every(TICK, self._tick)
        if node.is_worker:
            self._to_head, self._from_head = Pipe(self._timeline), Pipe(self._timeline)
            self._timeline.every(0.5, self._report)

    @property
    def fleet(self):
        return self.context.fleet

    @property
    def state(self):
        return self.context.state

    @property
    def ranks(self):
        return [p for p in self.processes.values() if isinstance(p, FakeRank) and p.alive]

    def post(self, event):
        if self.is_gone:
            return
        for effect in step(self.context, event, self._timeline.now):
            self._carry_out(effect)
        if self.context.is_dirty and not self._is_tick_due:
            self._is_tick_due = True
            self._timeline.after(0, self._tick)

    def _tick(self):
        self._is_tick_due = False
        self.ticks += 1
        self.post(events.Tick(self._timeline.now))

    def replace_controller(self, version=None):
        """The next one starts from a state that has been through JSON. Operators lose their connections.

        One who waits for an upgrade asks again. What the old controller was building is lost.
        """
        waiting = {each: self.world.commands[self, each] for each in self.context.commands}
        self.context = Context(msgspec.json.decode(msgspec.json.encode(self.state), type=State))
        self.post(events.ControllerStarted(id(self.context), version or self.state.version))
        for command_id, command in waiting.items():
            if isinstance(command, Upgrade):
                self.post(events.CommandReceived(command_id, Upgrade(only_wait=True)))
            else:
                self.answers[command_id].append(CONNECTION_CLOSED)

    def _later(self, seconds, action, *arguments, context=None):
        """Unless the controller has been replaced by then."""
        context = context or self.context
        self._timeline.after(seconds, lambda: self.context is context and action(*arguments))

    def kill(self):
        self.is_gone = True
        for process in self.processes.values():
            process.die()

    # The network between this node and the head.

    def _report(self):
        if not (self.is_cut_off or self.is_gone) and self.state.stage != "stopped":
            self._to_head.send(self._receive_report_at_head, make_report(self.fleet))

    def _receive_report_at_head(self, report):
        head = self.world.head
        if head.state.stage != "stopped":
            head.post(events.WorkerReported(report))
            self._from_head.send(self.post, events.HeadReplied(reply_to(head.fleet, report)))

    def when_connected(self, action, *arguments):
        if self.is_cut_off:
            self._held_back.append((action, arguments))
        else:
            action(*arguments)

    def reconnect(self):
        self.is_cut_off, held_back, self._held_back = False, self._held_back, []
        for action, arguments in held_back:
            action(*arguments)

    # The effects of `step`.

    def _carry_out(self, effect):
        match effect:
            case parent_link.Log(text):
                self.world.log.append(f"{self._timeline.now:7.2f} {self.name}: {text}")
            case events.Answer(command_id, reply) if not isinstance(reply, Progress):
                self.answers[command_id].append(reply)
                self.world.on_answer(self, self.world.commands[self, command_id], reply)
            case events.Publish(membership):
                self.world.on_publish(self, self.membership, membership)
                self.membership = membership
                for process in self.processes.values():
                    if isinstance(process, FakeApiServer):
                        process.publish(membership)
            case events.StartRanks(plans, release, incarnations):
                for plan, incarnation in zip(plans, incarnations, strict=True):
                    assert release.has_caches_for([plan])
                    kind = FakeEngine if self.cfg.is_external else FakeRank
                    self._start(kind, ProcessKey("rank", plan.local_rank), plan, release, incarnation)
            case events.SendWeights(slot, incarnation, address, order):
                answer = partial(events.WeightsLoaded, slot, incarnation)
                load = self.world.ranks_by_address[address].load
                reply_later = partial(self._later, 0.01, self.post, context=self.context)
                self._later(0.01, load, order, lambda reply: reply_later(answer(reply)))
            case events.CallRanks(command_id, members, calls):
                self._later(0.4, self._call_ranks, command_id, members, calls)
            case events.StartApiServer(_, row):
                self._start(
                    FakeProxyServer if self.cfg.is_external else FakeApiServer, ProcessKey("api", row)
                )
            case parent_link.Stop(key, grace):
                self.world.on_stop(self, self.processes[key])
                self.processes[key].stop(grace)
            case parent_link.Signal(key, signal.SIGKILL):
                self.processes[key].die()
            case parent_link.Signal(key, _):
                self.processes[key].frozen = True
            case events.BuildRelease(model, release_id, work):
                self._later(0.1, self.post, events.BuildEnded(model, release_id, _build(model, work)))
            case events.ProbeAddress(worker, address):
                reachable = not self.world.ranks_by_address[address].launcher.is_cut_off
                self._later(0.01, self.post, events.AddressProbed(worker, address, reachable))
            case events.TryInstalledVersion():
                self._later(0.6, self.replace_controller, str(int(self.state.version) + 1))
            case parent_link.SwitchVersion(back=True):
                self._later(0.6, self.replace_controller, str(int(self.state.version) - 1))

    def _call_ranks(self, command_id, members, calls):
        """Each call is a trainer's broadcast."""
        answers = {}
        for member in members:
            rank = self.world.ranks_by_address[member.announcement.address]
            is_reached = rank.runs and not rank.launcher.is_cut_off
            answers[member.rank] = EngineAnswer(0, 200 * is_reached)
            if is_reached:
                rank.tensors = f"{rank.release.version}@pushed-{command_id}"
        self.post(events.RanksAnswered(command_id, answers))

    def _start(self, kind, key, *arguments):
        assert key not in self.processes or not self.processes[key].alive, "two processes share a slot"
        self.processes[key] = kind(self, key, *arguments)


def _build(key, work):
    plans = work.plans if isinstance(work, Resize) else work.plan.ranks
    sizes = {plan.local_rank: (None, None) for plan in plans}
    if isinstance(work, Resize):
        return msgspec.structs.replace(work.release, cache_sizes=sizes)
    cfg, update = apply_changes(work.cfg, work.changes), work.changes.update
    if cfg.model == "absent" or (update and update.name == "absent"):
        return Failed("there is no such model")
    version = cfg.model + "'" * key
    cfg = work.running.asked if work.changes_only_weights else cfg
    experts = ExpertSet(f"{version}{update and update.id}", 8, cfg.expert_replicas)
    experts = experts if cfg.enable_expert_parallel else None
    in_place = not experts and (cfg.admin_port is not None or not cfg.is_external)
    return Release(cfg, cfg, "folder", version, experts, sizes, work.changes, "files", "", in_place)


class World:
    """It serves when it has been made. Subclasses check invariants in the `on_` methods."""

    ranks_announce_room = True
    kv_tokens = 0
    load_seconds = 1  # at most

    def __init__(self, layout, seed=0, **settings):
        self.layout = layout
        self.timeline = Timeline(seed)
        self.log = []
        self.clients = []
        self.ranks_by_address = {}
        self.start_faults = []  # functions that say whether a FakeRank fails to start
        self.poison = {}  # by a request's number: the position of the token at which it crashes a rank
        self.poison_crashes = Counter()
        self.foreign_poison_crashes = Counter()  # by a request's number: those from another node's poison
        self.engine_failures = defaultdict(list)  # by a request's number: the engines that failed it
        self.commands = {}
        self._numbers = itertools.count(1)
        self.launchers = []
        for index in range(len(LAYOUTS[layout])):
            self.launchers.append(FakeLauncher(self, *_node(layout, index, tuple(settings.items()))))
        self.head = self.launchers[0]
        self.wait_until(self.is_healthy)

    def on_publish(self, launcher, before, after):
        pass

    def on_stop(self, launcher, process):
        pass

    def on_answer(self, launcher, command, reply):
        pass

    def on_failure(self, client, error):
        pass

    def fails_to_start(self, rank):
        name = rank.release.weights.name
        return name == "bad" or any(fault(rank) for fault in self.start_faults)

    @property
    def ranks(self):
        return [rank for launcher in self.launchers for rank in launcher.ranks]

    @property
    def api_servers(self):
        """Those that accept connections."""
        return [
            launcher.processes[ProcessKey("api", status.row)]
            for launcher in self.launchers
            for status in launcher.state.api_servers.values()
        ]

    def is_healthy(self):
        fleet = self.head.fleet
        enabled = [member for member in fleet.members if member.state not in ("disabled", "idle")]
        return (
            all(each.state.stage == "serving" and not each.context.commands for each in self.launchers)
            and all(each.state.head_reply for each in self.launchers[1:])
            and all(
                sum(map(bool, each.fleet.own_usages)) >= len(each.state.api_servers)
                for each in self.launchers
            )
            and not any(
                each.state.pending(group) for each in self.launchers for group in each.state.groups.values()
            )
            and not any(model.rollout.is_under_way for model in fleet.state.models.values())
            and fleet.acknowledged
            and len(enabled) == fleet.ready_ranks == len(self.ranks)
            and all(process.runs for process in (*self.ranks, *self.api_servers))
            and {m.announcement.address for m in enabled} == {rank.address for rank in self.ranks}
        )

    def wait_until(self, condition, seconds=120):
        for _ in range(2 * seconds):
            if condition():
                return
            self.timeline.run(0.5)
        raise AssertionError(f"still not true after {seconds} s")

    def restart_launcher(self, index, saved_spec=None, **changes):
        """Kills it, and starts it with these settings."""
        old, (node, cfg) = self.launchers[index], _node(self.layout, index, tuple(changes.items()))
        old.kill()
        node = msgspec.structs.replace(node, name=f"{old.name}+")
        self.launchers[index] = FakeLauncher(self, node, cfg, saved_spec)
        self.head = self.launchers[0]

    def request(self, max_tokens, server=0, **job_fields):
        """None if that API server is not there to take it."""
        server = self.api_servers[server % len(self.api_servers)]
        if not (server.runs and server.membership and server.membership.stage == "serving"):
            return None
        self.clients.append(Client(server, len(self.clients) + 1, max_tokens, job_fields))
        server.accept(self.clients[-1])
        return self.clients[-1]

    def send(self, command, launcher=None, files=None):
        """Returns the list in which its answer will appear."""
        launcher, command_id = launcher or self.head, str(next(self._numbers))
        self.commands[launcher, command_id] = command
        launcher.post(events.CommandReceived(command_id, command, files))
        return launcher.answers[command_id]

    def send_reload(self, force=False, launcher=None, keys=(), **changes):
        """As if the launcher's file had these settings, besides those that it began with."""
        launcher = launcher or self.head
        files = events.SettingsFiles(
            _loaded(Config(**{**vars(launcher.cfg), **changes})), Credentials(dict(keys))
        )
        return self.send(Reload(force=force), launcher, files)

    def reload(self, *arguments, **changes):
        answers = self.send_reload(*arguments, **changes)
        self.wait_until(lambda: answers)
        return answers[0]

    def run(self, command, launcher=None):
        answers = self.send(command, launcher)
        self.wait_until(lambda: answers)
        return answers[0]

"""A whole deployment without I/O: real controllers and dispatchers, with fake processes and a fake clock."""

import itertools
import signal
from collections import Counter, defaultdict
from functools import cache

import msgspec

from fastdeploy_dp import Config
from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.sources import LoadedConfig, Sources
from fastdeploy_dp.ipc.control import Done, Progress, Reload
from fastdeploy_dp.ipc.experts import ExpertSet
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.actions import ResizeRelease
from fastdeploy_dp.launcher.admin.operation import Reading
from fastdeploy_dp.launcher.clock import TICK
from fastdeploy_dp.launcher.cluster.discovery import layout_of
from fastdeploy_dp.launcher.cluster.head import reply_to
from fastdeploy_dp.launcher.cluster.worker import make_report
from fastdeploy_dp.launcher.controller import Controller
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import Desired, NodeSpec, Observed, ProcessKey, initial_states
from tests.simulation.processes import Client, FakeApiServer, FakeRank, new_counters
from tests.simulation.timeline import Pipe, Timeline

HOST = Host("host", tuple(map(str, range(128))), 128, 1 << 40, (), False)
SETTINGS = {"device": "cpu", "stall_timeout": 3, "startup_timeout": 8, "retry_interval": 2}
NODES = {"head": "head:7000", "nnodes": 2}
EXPERTS = {"enable_expert_parallel": True}
# The settings of each launcher. The first is the head.
LAYOUTS = {
    "one rank": [{"dp": 1}],
    "three ranks": [{"dp": 3, "api_server_count": 2}],
    "two groups": [{"dp": 4, "group_size": 2, "start_concurrency": 1}],
    "prefill and decode": [{"prefill": 1, "decode": 2}],
    "a worker joins": [{"dp": 2, "head": "head:7000"}, {"dp": 1, "head": "head:7000"}],
    "two nodes": [{"dp": 2, **NODES, "node_rank": node} for node in (0, 1)],
    "a group spans nodes": [{"dp": 6, "group_size": 2, **NODES, "node_rank": node} for node in (0, 1)],
    "every node serves": [{"dp": 1, "head": "head:7000", "serve_api": True}] * 3,
    "two models": [{"models": [{"model": "old", "dp": 2}, {"model": "second"}]}],
    "two copies of experts": [{"dp": 4, **EXPERTS, "start_concurrency": 1}],
    "one copy of experts": [{"dp": 2, **EXPERTS, "expert_replicas": 1}],
    "experts on two nodes": [{"dp": 4, **EXPERTS, **NODES, "node_rank": node} for node in (0, 1)],
    "64 ranks": [{"dp": 64, "api_server_count": 1}],
}


@cache
def _node_spec(layout, index, model="old"):
    cfg = Config(model=model, **SETTINGS, **LAYOUTS[layout][index])
    plan = make_plan(cfg, HOST)
    ports = plan.api_ports if cfg.serve_api or not index else ()
    return NodeSpec(f"node{index}", cfg, HOST, plan, layout_of(cfg, plan), index > 0, ports)


def _loaded(cfg):
    return LoadedConfig(Sources(None, {}, [], {}), cfg, {})


class FakeLauncher:
    """What the Supervisor is in a real process."""

    def __init__(self, world, node):
        self.world, self.name, self.cfg = world, node.name, node.cfg
        self.controller = Controller(
            *initial_states(node, Credentials(), _loaded(node.cfg), world.timeline.now), effects=self
        )
        self.counters = new_counters(len(node.api_ports) + 1)
        self.processes = {}
        self.answers = defaultdict(list)
        self.membership = None
        self.settles = 0
        self.is_cut_off = False
        self._held_back = []
        self._timeline, self._is_settle_due = world.timeline, False
        self._settle()
        self._timeline.every(TICK, self._settle)
        if node.is_worker:
            self._to_head, self._from_head = Pipe(self._timeline), Pipe(self._timeline)
            self._timeline.every(0.5, self._report)

    @property
    def fleet(self):
        return self.controller.fleet

    @property
    def ranks(self):
        return [p for p in self.processes.values() if isinstance(p, FakeRank) and p.alive]

    def post(self, event):
        if self.controller.handle(event, self._timeline.now) and not self._is_settle_due:
            self._is_settle_due = True
            self._timeline.after(0, self._settle)

    def _settle(self):
        self._is_settle_due = False
        self.settles += 1
        self.controller.settle(self._timeline.now)

    def copy_states(self):
        """Goes on with states that have been through JSON, as they will in an upgrade."""
        states = self.fleet.desired, self.fleet.observed
        copies = msgspec.json.decode(msgspec.json.encode(states), type=tuple[Desired, Observed])
        assert copies == states
        self.controller = Controller(*copies, effects=self)

    # The network between this node and the head.

    def _report(self):
        if not self.is_cut_off and self.fleet.observed.stage != "stopped":
            self._to_head.send(self._receive_report_at_head, make_report(self.fleet))

    def _receive_report_at_head(self, report):
        head = self.world.head
        if head.fleet.observed.stage != "stopped":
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

    # The controller's effects.

    def log(self, text):
        self.world.log.append(f"{self._timeline.now:7.2f} {self.name}: {text}")

    def answer(self, command_id, reply):
        if not isinstance(reply, Progress):
            self.answers[command_id].append(reply)

    def publish(self, membership):
        self.world.on_publish(self, self.membership, membership)
        self.membership = membership
        for process in self.processes.values():
            if isinstance(process, FakeApiServer):
                process.publish(membership)

    def announce_serving(self, fleet):
        self.log("serving")

    def start_ranks(self, plans, release, incarnations):
        for plan, incarnation in zip(plans, incarnations, strict=True):
            key = ProcessKey("rank", plan.local_rank)
            assert key not in self.processes or not self.processes[key].alive, "two processes share a slot"
            self.processes[key] = FakeRank(self, key, plan, release, incarnation)

    def start_api_server(self, index, row):
        key = ProcessKey("api", row)
        assert key not in self.processes or not self.processes[key].alive, "two API servers share a row"
        self.processes[key] = FakeApiServer(self, key)

    def hand_over(self, command_id, *, back):
        self._timeline.after(0.1, self.copy_states)
        self._timeline.after(0.2, self.post, events.HandOverEnded(Done("")))

    def stop_process(self, key, *, gracefully):
        self.world.on_stop(self, self.processes[key])
        self.processes[key].stop(gracefully)

    def signal_process(self, key, number):
        if number == signal.SIGKILL:
            self.processes[key].die()
        else:
            self.processes[key].frozen = True

    def build_release(self, request):
        if isinstance(request, ResizeRelease):
            release = request.release
        else:
            key = request.plan.ranks[0].model
            cfg, version = request.cfg, request.cfg.model + "'" * key
            experts = ExpertSet(version, 8, cfg.expert_replicas) if cfg.enable_expert_parallel else None
            release = Release(cfg, cfg, "folder", version, experts)
        self._timeline.after(0.1, self.post, events.ReleaseBuilt(request.build_id, release))

    def probe_address(self, worker, address):
        reachable = not self.world.ranks_by_address[address].launcher.is_cut_off
        self._timeline.after(0.01, self.post, events.AddressProbed(worker, address, reachable))


class World:
    """It serves when it has been made. Subclasses check invariants in the `on_` methods."""

    def __init__(self, layout, seed=0):
        self.layout = layout
        self.timeline = Timeline(seed)
        self.log = []
        self.clients = []
        self.ranks_by_address = {}
        self.start_faults = []  # functions that say whether a FakeRank fails to start
        self.poison = {}  # by a request's number: the position of the token at which it crashes a rank
        self.poison_crashes = Counter()
        self.commands = {}
        self._numbers = itertools.count(1)
        self.launchers = []
        for index in range(len(LAYOUTS[layout])):
            self.launchers.append(FakeLauncher(self, _node_spec(layout, index)))
        self.head = self.launchers[0]
        self.wait_until(self.is_healthy)

    def on_publish(self, launcher, before, after):
        pass

    def on_stop(self, launcher, process):
        pass

    def fails_to_start(self, rank):
        return any(fault(rank) for fault in self.start_faults)

    @property
    def ranks(self):
        return [rank for launcher in self.launchers for rank in launcher.ranks]

    @property
    def api_servers(self):
        """Those that accept connections."""
        return [
            launcher.processes[ProcessKey("api", status.row)]
            for launcher in self.launchers
            for status in launcher.fleet.observed.api_servers.values()
        ]

    def is_healthy(self):
        fleet = self.head.fleet
        enabled = [member for member in fleet.members if member.state != "disabled"]
        return (
            all(
                each.fleet.observed.stage == "serving" and not each.fleet.desired.operations
                for each in self.launchers
            )
            and all(each.fleet.all_api_servers_are_up for each in self.launchers)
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

    def restart_worker(self, index, model):
        old = self.launchers[index]
        old.post(events.StopSignalled(urgent=False))
        self.wait_until(lambda: old.fleet.observed.stage == "stopped")
        node = msgspec.structs.replace(_node_spec(self.layout, index, model), name=f"{old.name} again")
        self.launchers[index] = FakeLauncher(self, node)

    def request(self, max_tokens, server=0):
        """None if that API server is not there to take it."""
        server = self.api_servers[server % len(self.api_servers)]
        if not (server.runs and server.membership and server.membership.stage == "serving"):
            return None
        self.clients.append(Client(server, len(self.clients) + 1, max_tokens))
        server.accept(self.clients[-1])
        return self.clients[-1]

    def send(self, command, launcher=None, reading=None):
        """Returns the list in which its answer will appear."""
        launcher, command_id = launcher or self.head, str(next(self._numbers))
        self.commands[launcher, command_id] = command
        launcher.post(events.CommandReceived(command_id, command, reading))
        return launcher.answers[command_id]

    def send_reload(self, force=False, **changes):
        """As if these had been changed in the head's file."""
        cfg = Config(**{**vars(self.head.fleet.desired.loaded.cfg), **changes})
        return self.send(Reload(force=force), reading=Reading(_loaded(cfg), Credentials()))

    def reload(self, force=False, **changes):
        answers = self.send_reload(force, **changes)
        self.wait_until(lambda: answers)
        return answers[0]

    def run(self, command, launcher=None):
        answers = self.send(command, launcher)
        self.wait_until(lambda: answers)
        return answers[0]

"""What goes into `step` and what comes out: the events that happen to a launcher, and its effects."""

from msgspec import Struct

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.launcher.release import Build, Release, Resize
from fastdeploy_dp.launcher.state import ProcessKey


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    """Runs the rules. Other events are only recorded, so that a burst of them is decided on together."""

    unix_time: float


class ProcessEvent(Event, frozen=True):
    key: ProcessKey


class ProcessSpawned(ProcessEvent, frozen=True):
    pid: int


class ProcessSent(ProcessEvent, frozen=True):
    message: control.FromChild


class RankSignalled(ProcessEvent, frozen=True):
    """It has set its slot in the readiness array."""


class ProcessExited(ProcessEvent, frozen=True):
    how: str
    killed: bool


class ProcessGone(ProcessEvent, frozen=True):
    """All its descendants have ended too."""

    log_tail: str


class ProcessUnkillable(ProcessEvent, frozen=True):
    pass


class BuildProgressed(Event, frozen=True):
    model: int
    release_id: str
    text: str


class BuildEnded(Event, frozen=True):
    model: int
    release_id: str
    result: Release | control.Failed


class StopSignalled(Event, frozen=True):
    signal: int


class SettingsFiles(Struct, frozen=True):
    """What the config file, the key file and the certificate hold now."""

    loaded: LoadedConfig | None
    credentials: Credentials


class CommandReceived(Event, frozen=True):
    command_id: str
    command: control.Command
    files: SettingsFiles | control.Failed | None = None  # for a command that needs them


class ControllerStarted(Event, frozen=True):
    pid: int
    version: str  # of this package
    problem: str | None = None  # why the installed version has been given up


class UpgradeDeclined(Event, frozen=True):
    """The installed version has not been tried."""

    failure: control.Failed | None  # None if it is the one that runs


class WorkerReported(Event, frozen=True):
    report: WorkerReport


class AddressProbed(Event, frozen=True):
    worker: str
    address: str
    reachable: bool


class HeadReplied(Event, frozen=True):
    reply: HeadReply | control.Failed


class Effect(Struct, frozen=True):
    """Nobody waits for one. What comes of it returns as an event."""


class Log(Effect, frozen=True):
    text: str


class Answer(Effect, frozen=True):
    command_id: str
    reply: control.Progress | control.Done | control.Failed


class Publish(Effect, frozen=True):
    membership: control.Membership


class AnnounceServing(Effect, frozen=True):
    pass


class StartRanks(Effect, frozen=True):
    plans: tuple[RankPlan, ...]
    release: Release
    incarnations: list[int]


class StartApiServer(Effect, frozen=True):
    index: int
    row: int


class StopProcess(Effect, frozen=True):
    key: ProcessKey
    gracefully: bool


class SignalProcess(Effect, frozen=True):
    key: ProcessKey
    signal: int


class BuildRelease(Effect, frozen=True):
    model: int
    release_id: str
    work: Build | Resize


class ProbeAddress(Effect, frozen=True):
    """Tests whether the head can connect to one of a worker's ranks."""

    worker: str
    address: str


class HandOver(Effect, frozen=True):
    """Has the installed version of this package take over from the running one, or goes back again."""

    back: bool

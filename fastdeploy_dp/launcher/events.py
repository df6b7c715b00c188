"""What goes into `step` and what comes out, besides the notices and orders in parent_link.py."""

from msgspec import Struct

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport
from fastdeploy_dp.ipc.messages import EngineAnswer, EngineCall
from fastdeploy_dp.ipc.weights import HasWeights, LoadWeights
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.launcher.release import Build, Release, Resize


class Tick(Struct, frozen=True):
    """Runs the rules. Other events are only recorded, so that a burst of them is decided on together."""

    unix_time: float


class ProcessSent(Struct, frozen=True):
    key: link.ProcessKey
    message: control.FromChild


class RankSignalled(Struct, frozen=True):
    """It has set its slot in the readiness array."""

    key: link.ProcessKey


class WeightsLoaded(Struct, frozen=True):
    slot: int
    incarnation: int
    answer: HasWeights


class RanksAnswered(Struct, frozen=True):
    command_id: str
    answers: dict[int, EngineAnswer]  # by rank


class BuildProgressed(Struct, frozen=True):
    model: int
    release_id: str
    text: str


class BuildEnded(Struct, frozen=True):
    model: int
    release_id: str
    result: Release | control.Failed


class SettingsFiles(Struct, frozen=True):
    """What the config file, the key file and the certificate hold now."""

    loaded: LoadedConfig | None
    credentials: Credentials


class CommandReceived(Struct, frozen=True):
    command_id: str
    command: control.Command
    files: SettingsFiles | control.Failed | None = None  # for a command that needs them


class ControllerStarted(Struct, frozen=True):
    pid: int
    version: str  # of this package
    problem: str | None = None  # why the installed version has been given up


class UpgradeDeclined(Struct, frozen=True):
    """The installed version has not been tried."""

    failure: control.Failed | None  # None if it is the one that runs


class WorkerReported(Struct, frozen=True):
    report: WorkerReport


class AddressProbed(Struct, frozen=True):
    worker: str
    address: str
    reachable: bool


class HeadReplied(Struct, frozen=True):
    reply: HeadReply | control.Failed


ProcessEvent = ProcessSent | RankSignalled | link.Spawned | link.Exited | link.Gone | link.Unkillable
ClusterEvent = WorkerReported | AddressProbed | HeadReplied
OperatorEvent = CommandReceived | link.Signalled | ControllerStarted | UpgradeDeclined
ResultEvent = BuildProgressed | BuildEnded | WeightsLoaded | RanksAnswered
Event = Tick | ProcessEvent | ResultEvent | ClusterEvent | OperatorEvent


# Nobody waits for an effect. What comes of it returns as an event.


class Answer(Struct, frozen=True):
    command_id: str
    reply: control.Progress | control.Done | control.EngineAnswers | control.Failed


class Publish(Struct, frozen=True):
    membership: control.Membership


class StartRanks(Struct, frozen=True):
    plans: tuple[RankPlan, ...]
    release: Release
    incarnations: list[int]


class SendWeights(Struct, frozen=True):
    slot: int
    incarnation: int
    address: str
    order: LoadWeights


class CallRanks(Struct, frozen=True):
    """Sends each of these members' engines its call, all at once."""

    command_id: str
    members: list[control.Member]
    calls: dict[int, EngineCall]  # by rank


class StartApiServer(Struct, frozen=True):
    index: int
    row: int


class BuildRelease(Struct, frozen=True):
    model: int
    release_id: str
    work: Build | Resize


class ProbeAddress(Struct, frozen=True):
    """Tests whether the head can connect to one of a worker's ranks."""

    worker: str
    address: str


class TryInstalledVersion(Struct, frozen=True):
    """Has the installed version of this package take over, if it passes its check."""


Effect = (
    Answer
    | Publish
    | StartRanks
    | SendWeights
    | CallRanks
    | StartApiServer
    | BuildRelease
    | ProbeAddress
    | TryInstalledVersion
    | link.Order
)

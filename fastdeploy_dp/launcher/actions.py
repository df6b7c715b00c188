"""What `reconcile` can ask for. The Controller carries these out, in order."""

from typing import Literal

from msgspec import Struct

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.control import Done, Failed, Progress
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.release import Release
from fastdeploy_dp.launcher.state import (
    ApiServerStatus,
    ApiSwap,
    GroupSpec,
    GroupStatus,
    LauncherStage,
    ModelTarget,
)


class Action(Struct, frozen=True):
    pass


# Edits to the desired state.


class SetModel(Action, frozen=True):
    model: ModelTarget


class ForgetModel(Action, frozen=True):
    key: int


class SetSettings(Action, frozen=True):
    """Those of the whole deployment."""

    cfg: Config
    credentials: Credentials
    loaded: LoadedConfig | None


class SetAdapters(Action, frozen=True):
    adapters: Adapters


class SetStop(Action, frozen=True):
    how: Literal["drain", "now"]


class AddGroup(Action, frozen=True):
    group: int
    spec: GroupSpec


class SetGroupSpec(Action, frozen=True):
    group: int
    spec: GroupSpec


class ForgetGroup(Action, frozen=True):
    group: int


class SetOperation(Action, frozen=True):
    operation: Operation


class AnswerCommand(Action, frozen=True):
    """Logs the reply and sends it to whoever gave the command. Done and Failed also end the operation."""

    command_id: str
    reply: Progress | Done | Failed


# Records of what the launcher has decided.


class SetStage(Action, frozen=True):
    stage: LauncherStage
    failure: Failed | None = None


class SetGroupStatus(Action, frozen=True):
    group: int
    status: GroupStatus


class SetApiServerStatus(Action, frozen=True):
    index: int
    status: ApiServerStatus


class SetApiSwap(Action, frozen=True):
    swap: ApiSwap | None


class ForgetBuild(Action, frozen=True):
    build_id: str


class RecordError(Action, frozen=True):
    slot: int
    error: str
    is_new_crash: bool = False


class RemoveWorker(Action, frozen=True):
    name: str
    reason: str


class LoseHead(Action, frozen=True):
    trouble: str


# Effects outside the launcher. What comes of them returns as events.


class Log(Action, frozen=True):
    text: str


class AnnounceServing(Action, frozen=True):
    pass


class StartRanks(Action, frozen=True):
    group: int


class StopRanks(Action, frozen=True):
    group: int


class SignalRank(Action, frozen=True):
    slot: int
    signal: int


class StartApiServer(Action, frozen=True):
    index: int
    row: int


class StopApiServer(Action, frozen=True):
    row: int
    gracefully: bool


class HandOver(Action, frozen=True):
    """Executes the installed version of this package in place of the running one, or goes back again."""

    command_id: str
    back: bool


class BuildRelease(Action, frozen=True):
    """Fetches the model that `source` names, checks it, and sizes the caches for the ranks of `plan`."""

    build_id: str
    cfg: Config
    source: Config
    plan: Plan
    memory_share: float  # of the node's, which its models share by their numbers of ranks


class ResizeRelease(Action, frozen=True):
    """Sizes the caches of the `added` ranks, from the memory that the `running` ones were not promised."""

    build_id: str
    release: Release
    added: tuple[RankPlan, ...]
    running: tuple[Config, ...]
    memory_share: float


class ProbeAddress(Action, frozen=True):
    """Tests whether the head can connect to one of a worker's ranks."""

    worker: str
    address: str

"""A command that is under way, as plain data: the steps that remain, and those that are done.

For example, a rolling restart of two groups is PrepareHere, PrepareWorkers, Replace(0), Replace(1),
RequireReadyRank, Commit and AwaitApiServers. A rollback swaps the remaining steps for Replace steps in
reverse order. commands.py chooses the steps, steps.py says what each does, and operations.py runs them.

A `reload` is a series of tasks, such as a rolling restart of one model and then the scaling of another. Each
task gets its steps when its turn comes, and is rolled back by itself.
"""

from typing import Any

from msgspec import Struct

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.control import Command, RollingRestart, Scale
from fastdeploy_dp.launcher.failure import FailureReport


class Reading(Struct, frozen=True):
    """What the config file, the key file and the certificate hold now."""

    loaded: LoadedConfig | None
    credentials: Credentials


class _Step(Struct, frozen=True, tag=True):
    pass


class PrepareHere(_Step, frozen=True):
    """Fetch and check the model for these settings."""

    rollout: str
    settings: dict[str, Any]


class PrepareWorkers(_Step, frozen=True):
    """Have every worker node do the same."""

    rollout: str
    settings: dict[str, Any]


class Replace(_Step, frozen=True):
    """Drain one group and start it again, on every node that holds a part of it."""

    group: int
    use_prepared: bool = False
    force: bool = False
    plans: tuple[RankPlan, ...] | None = None  # if its ranks get other roles


class RequireReadyRank(_Step, frozen=True):
    pass


class Commit(_Step, frozen=True):
    """Make the prepared release the one that every later start uses. Workers follow when they hear."""


class SizeCaches(_Step, frozen=True):
    """Work out how much memory new ranks can have."""

    added: tuple[RankPlan, ...]


class AddGroups(_Step, frozen=True):
    plans: tuple[RankPlan, ...]


class RemoveGroup(_Step, frozen=True):
    group: int
    force: bool = False


class SetDisabled(_Step, frozen=True):
    """On every node that holds a part of the group."""

    group: int
    disabled: bool
    force: bool = False


class AddModel(_Step, frozen=True):
    cfg: Config


class RemoveModel(_Step, frozen=True):
    """Refuse its new requests, let the open ones end, and stop its ranks."""


class NoteChanges(_Step, frozen=True):
    """Record that these of the file's changes to the model have been applied."""

    changes: dict[str, Any]


class ApplyLiveSettings(_Step, frozen=True):
    """Apply all the changes that touch no rank. It ends each `reload`."""

    reading: Reading
    changes: dict[str, Any]  # to the whole deployment
    model_changes: dict[int, dict[str, Any]]


class HandOverTo(_Step, frozen=True):
    """Have the installed version of this package take over from the running one, or else go back."""

    installed: bool


class SwapApiServer(_Step, frozen=True):
    index: int


class Forward(_Step, frozen=True):
    """Have the worker node that runs a rank carry out a command for it."""

    worker: str
    command: Command


class AwaitApiServers(_Step, frozen=True):
    """Wait until all API servers act on the new state, so that the command's effect is visible."""


Step = (
    PrepareHere
    | PrepareWorkers
    | Replace
    | RequireReadyRank
    | Commit
    | SizeCaches
    | AddGroups
    | RemoveGroup
    | SetDisabled
    | AddModel
    | RemoveModel
    | NoteChanges
    | ApplyLiveSettings
    | HandOverTo
    | SwapApiServer
    | Forward
    | AwaitApiServers
)


class RemoteCommand(Struct, frozen=True):
    """The head repeats it in each reply to that worker, until the step ends."""

    id: str
    worker: str  # its name
    label: str  # how messages name the worker
    command: Command
    progress_passed_on: int = 0  # how many of the worker's Progress messages the operator has had


class CatchUp(Struct, frozen=True, tag=True):
    """A worker's own command, to reach the outcome of a rolling restart that it has missed in part."""


class Task(Struct, frozen=True):
    model: int
    work: RollingRestart | Scale | AddModel | RemoveModel | ApplyLiveSettings
    changes: dict[str, Any] = {}  # those of the file's changes that it applies


class Operation(Struct, frozen=True):
    id: str
    command: Command | CatchUp  # or that of the task under way
    steps: tuple[Step, ...]  # the first is the current one
    success: str  # what the operator is told at the end
    model: int = 0  # the key of the model that the steps are about
    later: tuple[Task, ...] = ()
    done: tuple[Step, ...] = ()  # including those that failed
    began_at: float | None = None  # when the current step began; None until it has
    remote: tuple[RemoteCommand, ...] = ()  # of the current step
    were_ready: frozenset[int] = frozenset()  # the groups that served just before they were first replaced
    failure: FailureReport | None = None  # once set, the remaining steps undo what was done

    @property
    def is_rolling_out(self) -> bool:
        """Whether groups may now be running the prepared release."""
        return any(isinstance(step, PrepareWorkers) for step in self.done) and Commit() not in self.done

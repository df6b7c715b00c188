"""A command that is under way, as plain data: the steps that remain, and those that are done.

For example, a rolling restart of two groups is PrepareHere, PrepareWorkers, Replace(0), Replace(1),
RequireReadyRank, Commit and AwaitApiServers. A rollback swaps the remaining steps for Replace steps in
reverse order. commands.py chooses the steps, steps.py says what each does, and operations.py runs them.
"""

from msgspec import Struct

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.ipc.control import Command
from fastdeploy_dp.launcher.failure import FailureReport


class _Step(Struct, frozen=True, tag=True):
    pass


class PrepareHere(_Step, frozen=True):
    """Fetch and check the model for these settings."""

    rollout: str
    settings: dict[str, str]


class PrepareWorkers(_Step, frozen=True):
    """Have every worker node do the same."""

    rollout: str
    settings: dict[str, str]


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

    added: int


class AddGroups(_Step, frozen=True):
    plans: tuple[RankPlan, ...]


class RemoveGroup(_Step, frozen=True):
    group: int
    force: bool = False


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


class Operation(Struct, frozen=True):
    id: str
    command: Command | CatchUp
    steps: tuple[Step, ...]  # the first is the current one
    success: str  # what the operator is told at the end
    done: tuple[Step, ...] = ()  # including those that failed
    began_at: float | None = None  # when the current step began; None until it has
    remote: tuple[RemoteCommand, ...] = ()  # of the current step
    were_ready: frozenset[int] = frozenset()  # the groups that served just before they were first replaced
    failure: FailureReport | None = None  # once set, the remaining steps undo what was done

    @property
    def is_rolling_out(self) -> bool:
        """Whether groups may now be running the prepared release."""
        return any(isinstance(step, PrepareWorkers) for step in self.done) and Commit() not in self.done

"""What the rules and the commands work with: the state, the time, and a list of effects to add to."""

from collections.abc import Callable, Generator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fastdeploy_dp.ipc.control import Done, Failed, Progress
from fastdeploy_dp.launcher.events import Answer, Effect, Log
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.state import Model, Stage, State

# A command that has edited the spec. It yields for as long as its condition does not hold.
Waiting = Generator[None, None, Done | Failed]


def all_of(waiting: list[Waiting], say: Callable[[str], None], success: str | None = None) -> Waiting:
    """Waits for all. The outcome is the first failure, or else `success`, or else the last outcome."""
    outcomes: list[Done | Failed] = []
    while waiting:
        for each in list(waiting):
            try:
                next(each)
            except StopIteration as end:
                waiting.remove(each)
                outcomes.append(end.value)
        if waiting:
            yield
    outcomes += [Done(success)] if success else []
    result = next((outcome for outcome in outcomes if isinstance(outcome, Failed)), outcomes[-1])
    for outcome in outcomes[: -1 if success else None]:
        if outcome is not result:
            say(outcome.summary if isinstance(outcome, Failed) else outcome.text)
    return result


class Context:
    def __init__(self, state: State) -> None:
        self.state = state
        self.fleet = Fleet(state)
        self.now = 0.0
        self.unix_time = 0.0  # at the latest tick
        self.effects: list[Effect] = []  # of the step under way
        self.commands: dict[str, Waiting] = {}  # by id
        self.has_news = True  # whether the state has changed since the rules last ran

    def changed(self) -> None:
        """Call it after a change that was not made with `update`."""
        self.has_news, self.fleet = True, Fleet(self.state)

    def update(self, target: Struct, /, **changes: Any) -> None:
        """Sets fields of a part of the state."""
        for name, value in changes.items():
            if (old := getattr(target, name)) is not value and old != value:
                setattr(target, name, value)
                self.changed()

    def edit(self, model: Model, **changes: Any) -> None:
        """Sets fields of a model's spec."""
        self.update(model, spec=replace(model.spec, **changes))

    def enter(self, stage: Stage, failure: Failed | None = None) -> None:
        self.update(self.state, stage=stage, stage_since=self.now, failure=self.state.failure or failure)

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, text: str) -> None:
        self.do(Log(text))

    def report(self, text: str) -> None:
        """Logs it, and shows it to every operator who waits."""
        self.log(text)
        self.effects += [Answer(command_id, Progress(text)) for command_id in self.commands]

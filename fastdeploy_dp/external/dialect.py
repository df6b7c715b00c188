"""The interface behind which each engine stands. By itself, it describes any OpenAI-compatible server."""

import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.slot import Slot
from fastdeploy_dp.ipc.control import Pairing

Json = dict[str, Any]
Ask = Callable[[str, Json], Awaitable[Json]]  # posts a body to one of the engine's routes

# What to do instead of passing an engine's flag, for those that every engine has.
LISTENER = "use our own --host and --port; the engine stays behind them"
KEY = "set FD_DP_API_KEY; the engine gets a key of its own"


class Marks(msgspec.Struct, gc=False):
    """What one event of a stream tells of its tokens."""

    ids: list[int]
    prompt: list[int] | None = None
    total: int | None = None  # generated so far, from an engine whose events may skip ids


class Dialect:
    title = "the engine"

    # Starting it.

    program = ""
    install_hint = "check --engine-command"
    key_variables: tuple[str, ...] = ()
    planned: ClassVar[Mapping[str, str]] = {}  # flags that the plan decides; see `refuse_contradictions`
    unwanted_variables = re.compile("PROMETHEUS_MULTIPROC_DIR")  # it would merge all ranks' metrics

    def find_program(self, cfg: Config) -> str:
        """Its absolute path. Raises ConfigError with a hint."""
        name = os.path.expanduser(self.program_name(cfg))
        # Our own environment's programs count even if that was not activated.
        if found := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
            return os.path.abspath(found)
        raise ConfigError(f"cannot find the program {name}; {self.install_hint}")

    def program_name(self, cfg: Config) -> str:
        return cfg.engine_bin or self.program

    def arguments(self, slot: Slot) -> list[str]:
        """Those that the plan and our settings make. Raises ConfigError for a slot that it cannot fill."""
        raise NotImplementedError

    def options(self, slot: Slot) -> Mapping[str, object]:
        """The user's settings that are to become flags."""
        return slot.cfg.engine_options

    def variables(self, slot: Slot) -> dict[str, str]:
        return {}

    def files(self, slot: Slot) -> dict[Path, str]:
        return {}

    # Watching it.

    owner = ""  # what its model list gives as `owned_by`
    progress_metrics = re.compile(r"^[\w:]*tokens\w*(?:\{.*\})? \S+$", re.MULTILINE)  # move while it works
    sleeps_when_stuck = False  # on a CPU. Engines that wait for each other spin instead

    def client_status(self, status: int, body: bytes) -> int | None:
        """For a failure that is the client's fault, the status to give. None if another rank may succeed."""
        return status if 400 <= status < 500 and status != 429 else None

    def usage(self, chunk: Json) -> Json | None:
        return chunk.get("usage")

    # Continuing its streams.

    id_fields: ClassVar[Json] = {}  # have a stream give its token ids; none if it cannot be continued
    can_tokenize = False
    renders_prompts = False  # has `prompt_ids`
    default_completion_tokens: int | None = None

    def take_marks(self, chunk: Json, choice: Json) -> Marks:
        """Also removes what `id_fields` added to the event."""
        raise NotImplementedError

    def put_ids(self, choice: Json, ids: list[int]) -> None:
        """The reverse, for a client that asked for `return_token_ids` itself."""

    def prompt_fields(self, ids: list[int]) -> Json:
        return {"prompt": ids}

    async def prompt_ids(self, ask: Ask, body: Json) -> list[int]:
        """For an engine whose streams do not give them."""
        raise NotImplementedError

    async def tokenize(self, ask: Ask, text: str) -> list[int]:
        raise NotImplementedError

    async def detokenize(self, ask: Ask, ids: list[int]) -> str:
        raise NotImplementedError

    # Prefill and decode.

    def pairing(self, cfg: Config) -> Pairing | None:
        return None

    def prefill_body(self, body: Json) -> Json:
        """In turn: the first leg's request."""
        raise NotImplementedError

    def decode_fields(self, answer: Json) -> Json:
        """In turn: what the first leg's answer adds to the second's request."""
        raise NotImplementedError

    def pair_fields(self, request_id: str, prefill: Json, decode: Json) -> Json:
        """Together: what both legs' requests gain from the two registrations."""
        raise NotImplementedError

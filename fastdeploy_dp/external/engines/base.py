"""The interface that hides the differences between external engines."""

import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fastdeploy_dp.config.plan import Plan, RankPlan, device_variable
from fastdeploy_dp.config.settings import Config, RoleConfig
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.options import EngineOptions
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.control import Pairing
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.weights import LoadWeights

Json = dict[str, Any]
PostJson = Callable[[str, Json], Awaitable[Json]]  # posts a body to a path of the engine; returns the answer
ReservePort = Callable[..., int]  # see `Reservations.add`


class PauseRoute(NamedTuple):
    """A pair of an engine's own routes. Between calls of the two, it cannot answer a request."""

    pause: str
    resume: str
    # For an engine that can resume in stages: a page that answers `{"is_...": true}` until the last stage.
    check: str | None = None


class TokenizerFields(NamedTuple):
    text: str  # holds the text in a request to /tokenize, and in the answer of /detokenize
    plain: str  # set to false, it keeps /tokenize from producing special tokens


class SamplingDefaults(NamedTuple):
    """What an engine applies although the request does not show it."""

    max_tokens: int | None = None  # for a request that states no limit
    token_cap: int | None = None  # for every request
    has_penalty: bool = False  # one that counts only the output's tokens


@dataclass(frozen=True)
class LaunchContext:
    """All that one rank's command line may depend on."""

    cfg: Config
    plan: RankPlan
    group: tuple[RankPlan, ...]  # the ranks of its group that are on this node, including this one
    environ: Mapping[str, str]  # the environment that the engine inherits
    api_key: str  # the key that the engine must require of its rank
    scratch: Path  # a folder that is removed when the engine ends

    @property
    def model_name(self) -> str:
        """The name under which the engine must serve the model."""
        return self.cfg.served_model_name or self.cfg.model

    @property
    def shares_experts(self) -> bool:
        """Whether the group's engines are data-parallel ranks that compute together."""
        return self.cfg.spreads_experts and self.plan.group_size > self.plan.nodes

    @property
    def spans_nodes(self) -> bool:
        """Whether the engine computes together with engines on other nodes."""
        return self.plan.nodes > 1 or (self.shares_experts and len(self.group) < self.plan.group_size)

    @property
    def tp(self) -> int:
        """The devices of each pipeline stage, on all nodes."""
        return len(self.plan.devices) * self.plan.nodes // self.cfg.pp

    @property
    def group_devices(self) -> list[str]:
        """Those on this node."""
        return [device for rank in self.group for device in rank.devices]

    @property
    def user_args(self) -> tuple[str, ...]:
        return self.cfg.engine_args + self._role.engine_args

    @property
    def user_env(self) -> dict[str, str]:
        return self.cfg.engine_env | self._role.engine_env

    def showing(self, devices: Sequence[str]) -> dict[str, str]:
        """The variables that make these accelerators visible, and no others."""
        return dict.fromkeys(["CUDA_VISIBLE_DEVICES", device_variable(self.environ)], ",".join(devices))

    def inherited_or(self, **defaults: str) -> dict[str, str]:
        return {name: self.environ.get(name, value) for name, value in defaults.items()}

    @property
    def _role(self) -> RoleConfig:
        return {"prefill": self.cfg.prefill, "decode": self.cfg.decode}.get(self.plan.role) or RoleConfig()


@dataclass(frozen=True)
class Launch:
    """How one rank's engine is started, and what its rank must know about an engine that is started so."""

    arguments: list[str]  # those that follow from the plan and our settings
    user_options: Mapping[str, object]  # those of the user's `engine_options` that are passed as flags
    variables: dict[str, str] = field(default_factory=dict)  # besides those for its devices and its key
    files: dict[Path, str] = field(default_factory=dict)  # to write into `context.scratch` first
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    monitoring_port: int | None = None  # of its /metrics, if that is not its API's
    private_slots: int = 0  # the number of its slots, if it caches prompts nowhere else
    saves_slots: bool = False  # in `context.scratch`
    max_sequences: int = 0  # that it runs at once; 0 if API servers must find that out
    shares_context: bool = False  # whether its sequences fail if together they exceed its context length
    has_plugin: bool = False  # the one that `force_tokens` needs
    returns_routed_experts: bool = False  # on its own /inference/v1/generate


class UnsupportedField(Exception):
    """The engine would answer as if the request lacked this field."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


class EngineApi:
    """How to talk to an engine that runs. It has no state, and one instance serves all ranks.

    The defaults describe a generic OpenAI-compatible server, whose streams can only be replayed and which has
    no prefill and decode roles.
    """

    title = "the engine"  # its name in messages
    owned_by = ""  # that field's value in its /v1/models, by which an attached server is recognized

    # Sending it a client's request.

    cache_isolation: Literal["salt", "slots"] | None = None  # see external/isolation.py

    def adapt_request(self, body: Json, *, is_chat: bool) -> Json:
        """A chat or text completion, with the fields that it would ignore put in its own terms.

        Returns `body` itself if there are none. Raises UnsupportedField for one that has no such form.
        """
        return body

    # Checking its health and reading its answers.

    paused_status: int | None = None  # of its /health while it has no weights, which is not a failure
    full_message: re.Pattern[bytes] | None = None  # in an error that only means "wait", as status 429 does
    slow_status: int | None = None  # of its /health during a long step, which may still end
    # An operator may `call` these. The defaults are vLLM's, and then SGLang's.
    pause_routes: tuple[PauseRoute, ...] = (
        PauseRoute("/pause", "/resume"),
        PauseRoute("/sleep", "/wake_up", "/is_sleeping"),
        PauseRoute("/pause_generation", "/continue_generation"),
        PauseRoute("/release_memory_occupation", "/resume_memory_occupation"),
    )
    takes_any_name = False  # whether it answers for "default", and for any name unless it was given one
    # Matches the lines of its /metrics that change only when its model has computed something.
    progress_metrics = re.compile(
        r"^(?![\w:]*max)[\w:]*(?:(?:generat[a-z]+|completion|output|decode)_tokens|tokens_predicted).*$",
        re.MULTILINE,
    )
    # Whether using CPU time counts as progress, on a CPU. That is wrong for an engine that busy-waits when
    # it is stuck, as those with several cooperating processes do.
    cpu_time_is_progress = False
    # Whether it is known to serve the Responses and Messages APIs itself. Any other engine is asked.
    has_agent_apis = False
    # Fields of a completion at whose first use it compiles for so long that it would seem frozen.
    slow_first_fields: Mapping[str, object] = {}

    async def safe_tasks(self, cfg: Config, get_page: Callable[[str], Awaitable[str]]) -> list[str] | None:
        """The only tasks that it may be asked for, or [] if unknown. `get_page` is for its /metrics port.

        Most engines refuse a task that their model cannot do. For those this is None, and we try every task.
        """
        return None

    def client_error_status(self, status: int, body: bytes) -> int | None:
        """The status to send the client if this error is the client's fault.

        None means that it is the engine's fault, so the request may succeed on another rank.
        """
        # 401 is about our key, not the client's. 501 is for a task that the engine was not started for.
        return status if (400 <= status < 500 and status not in (401, 429)) or status == 501 else None

    def corrected_chat_answer(self, body: Json, answer: bytes) -> bytes:
        """Its answer to a chat request that is not streamed, with nothing that a stream would lack."""
        return answer

    def usage(self, event: Json) -> Json | None:
        """The token counts in a stream's event, in the form of OpenAI's `usage`."""
        return event.get("usage")

    # Resuming a stream that another rank began; see external/streams/strategies.py.

    # For an engine that takes `return_token_ids`: matches the values that this field adds to an event.
    # A match begins at the `s":` that ends the value's name. A literal start makes the search much quicker.
    token_id_pattern: re.Pattern[bytes] | None = None
    may_skip_token_ids = False  # whether it sends no event at all for a token that a parser withholds
    streams_all_logprobs = False  # even those of tokens without text, such as a tag or half a character
    tokenizer: TokenizerFields | None = None  # if it has /tokenize and /detokenize
    default_max_tokens: int | None = None  # its limit for a text completion that states none
    seeds_each_choice = False  # whether the choices of a request with a seed differ from each other
    parses_completions = False  # whether it runs the reasoning parser on /v1/completions too
    reasoning_budget_field: str | None = None  # of a chat request: the most tokens for its reasoning

    def resume_order(self, request: StreamRequest) -> tuple[StrategyName, ...]:
        """The strategies that it supports for this request, the cheapest first."""
        return ("replay",)

    def prompt_fields(self, ids: list[int], *, is_chat: bool) -> Json:
        """The fields that replace a request's prompt with these token ids."""
        return {"prompt": ids}

    def force_tokens(self, body: Json, ids: list[int]) -> Json:
        """The request, changed so that its output begins with these tokens."""
        raise NotImplementedError

    def prefill_answer(self, body: Json, reasoning: str, content: str, *, is_reasoning: bool) -> Json:
        """The chat request, changed so that it continues an answer that begins like this."""
        raise NotImplementedError

    async def prompt_ids(self, post: PostJson, body: Json) -> list[int] | None:
        """The token ids of a request's prompt, for an engine whose streams do not report them."""
        return None

    # New weights.

    def weights_calls(self, order: LoadWeights) -> list[tuple[str, Json]]:
        """The paths and bodies to post in turn, so that an idle engine has those weights and no stale KV."""
        return []

    # Separate prefill and decode ranks.

    def pairing(self, cfg: Config) -> Pairing | None:
        """How a request reaches its prefill rank and its decode rank. None if we do not arrange that.

        With "in turn", the decode rank gets it once the prefill rank has answered; implement `prefill_body`
        and `decode_fields`. With "together", both get it at once; implement `registration` and `pair_fields`.
        """
        return None

    def prefill_body(self, body: Json) -> Json:
        """The request for the prefill rank, made from the client's."""
        raise NotImplementedError

    def decode_fields(self, prefill_answer: Json) -> Json:
        """The fields to add to the decode rank's request, so that it can fetch the prompt's KV cache."""
        raise NotImplementedError

    def registration(self, context: LaunchContext) -> Json:
        """What the other engine of a pair must know about this one."""
        raise NotImplementedError

    def pair_fields(self, request_id: str, prefill: Json, decode: Json) -> Json:
        """The fields to add to both ranks' requests, given the registrations of their two engines."""
        raise NotImplementedError


class EngineAdapter:
    """How to start an engine, for which it needs at least `program` and `launch`. It has no state."""

    api = EngineApi()
    options = EngineOptions()  # those that are not simply passed on to it

    # Finding the program and the model.

    program = ""  # looked up on PATH, unless --engine-bin is given
    install_hint = "check --engine-command"  # the remedy if the program is missing
    is_container_default = False  # whether containers and --engine auto choose it, if it is installed

    def program_name(self, cfg: Config) -> str:
        return cfg.engine_bin or self.program

    def find_program(self, cfg: Config) -> str:
        """The program's absolute path. Raises ConfigError with the install hint."""
        name = os.path.expanduser(self.program_name(cfg))
        # Also look beside our own Python, in case its virtual environment was not activated.
        if found := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
            return os.path.abspath(found)
        raise ConfigError(f"cannot find the program {name}; {self.install_hint}")

    def uses_model(self, cfg: Config) -> bool:
        """Whether we download `--model` for it. If not, it has its own, or downloads that itself."""
        return True

    def model_options(self, cfg: Config, model: Path) -> dict[str, str]:
        """Engine options that follow from the fetched model's files. The user's own options override them."""
        return {}

    # Starting it.

    key_variables: tuple[str, ...] = ()  # the environment variables from which it reads its API key
    # Inherited variables that are removed. This one would merge the metrics of all ranks.
    unwanted_variables = re.compile("PROMETHEUS_MULTIPROC_DIR")
    local_media_flag: str | None = None  # its flag that lets requests read images from a local folder
    binds_queue_port = False  # whether it listens on `engine_worker_queue_port`, so that the rank must not

    def with_extra_ports(self, plan: RankPlan, reserve: ReservePort) -> RankPlan:
        """Fills in any ports that it needs besides `engine_port` and `group_port`."""
        return plan

    def launch(self, context: LaunchContext) -> Launch:
        """Raises ConfigError for a layout or a setting that the engine does not support."""
        raise NotImplementedError

    # Whether it gets weights from a trainer by their name. If so, each start is followed by `weights_calls`.
    fetches_weights = False

    def loads_weights_in_place(self, cfg: Config, plan: Plan) -> bool:
        """Whether `weights_calls` work on an engine that is started so. If not, an update restarts it."""
        return False

    def differences(self, cfg: Config, plan: Plan) -> Iterable[str]:
        """Where we behave otherwise than the engine alone would, for a user who gave us its own line."""
        return ()

    def start_warnings(self, context: LaunchContext) -> Iterable[str]:
        """What the user should know about these settings, or about the installed version."""
        return ()

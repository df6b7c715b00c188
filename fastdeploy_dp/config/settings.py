"""Declares every setting once. Flags, variables and YAML keys are all derived from the fields of Config.

A field has its section of the help, its default, its parser and its traits. The text below it is its help.
"""

import ast
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fastdeploy_dp.config import values
from fastdeploy_dp.config.values import integer, list_of, one_of, seconds, switch, text
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.known_engines import (
    AUTO_ENGINE,
    BUILTIN_ENGINE,
    EXTERNAL_ENGINES,
    KNOWN_ENGINES,
    EngineTraits,
)

MAX_RANKS = 1024
MAX_BODY_BYTES = 200 << 20  # a body must fit in one message to a rank
ALIASES = {"data_parallel_size": "dp", "tensor_parallel_size": "tp", "pipeline_parallel_size": "pp"}

# The traits of a setting. These say whose it is, and what a change of it takes. A setting with none of them
# is the whole deployment's, and needs a full restart.
LAYOUT = 1 << 0  # a model's; it decides the model's part of the plan
ENGINE = 1 << 1  # a model's; a change restarts its ranks
REQUEST = 1 << 2  # a model's; no rank acts on it, so a change applies at once
LIVE = 1 << 3  # the deployment's; a change applies at once
# Exceptions to those.
SCALE = 1 << 4  # a change adds or removes ranks
ROLE = 1 << 5  # a RoleConfig: a change of its engine's arguments or variables restarts the ranks
ON_FOR_GOOD = 1 << 6  # turning it on or off needs a full restart
# Who acts on it.
BUILTIN_ONLY = 1 << 7
EXTERNAL_ONLY = 1 << 8
ALSO_ENGINE_OPTION = 1 << 9  # external engines have an option of this name, and get the setting as that
CLIENT = 1 << 10  # `batch` uses it even with a deployment that is already running
# How it combines with others.
ADDS_UP = 1 << 11  # a source adds to the values of the others, and does not replace them
NOT_INHERITED = 1 << 12  # outside a `models` list, it is no default for the entries
OURS_WINS = 1 << 13  # an engine's argument that contradicts it is dropped, and not refused
RANK_COUNT = 1 << 14  # giving it decides the number of ranks
# How it is given and shown.
COMMON = 1 << 15  # --help shows it; the others are under --help-all
ROLLING = 1 << 16  # `restart --rolling` takes it as a flag
SEVERAL = 1 << 17  # the flag of `serve` takes several words
NO_FLAG = 1 << 18  # it is only a variable and a YAML key
SECRET = 1 << 19  # its value may hold a secret, and is never shown


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(section: str, default: object, parse: Callable[[object], object], traits: int = 0) -> Any:
    metadata = {"section": section, "parse": parse, "traits": traits}
    is_shown = not traits & SECRET
    if default == {}:
        return field(default_factory=dict, repr=is_shown, hash=False, metadata=metadata)
    return field(default=default, repr=is_shown, hash=is_shown, metadata=metadata)


_model = partial(_setting, "model")
_layout = partial(_setting, "layout")
_engine = partial(_setting, "engine")
_api = partial(_setting, "API")
_access = partial(_setting, "keys, TLS and CORS")
_experts = partial(_setting, "mixture-of-experts models")
_nodes = partial(_setting, "several nodes")
_splitwise = partial(_setting, "prefill and decode")
_builtin = partial(_setting, "the built-in engine")
_fastdeploy = partial(_setting, "FastDeploy")
_failover = partial(_setting, "failover on external engines")
_logs = partial(_setting, "logs and traces")
_supervision = partial(_setting, "supervision")

_rank_count = integer(1, MAX_RANKS)
_count_or_auto = values.or_words(_rank_count, {"auto": "auto"}, "or auto")


@dataclass(frozen=True)
class RoleConfig:
    """The settings of the prefill ranks or of the decode ranks, when one launcher runs both."""

    dp: int = 1
    tp: int | None = None
    engine_args: tuple[str, ...] = field(default=(), repr=False)  # appended to Config.engine_args
    engine_env: dict[str, str] = field(default_factory=dict, repr=False, hash=False)


_ROLE_KEYS: dict[str, Callable[[object], Any]] = {
    "dp": _rank_count,
    "tp": _rank_count,
    "engine_args": values.words,
    "engine_env": values.variables,
}
_ROLE_ALIASES = {**ALIASES, "args": "engine_args", "env": "engine_env"}


def _role(value: object) -> RoleConfig:
    if isinstance(value, RoleConfig):
        return value
    section = value if isinstance(value, Mapping) else {"dp": value}
    names = {key: str(key).strip().lower().replace("-", "_") for key in section}
    given = {_ROLE_ALIASES.get(name, name): section[key] for key, name in names.items()}
    if not given or given.keys() - _ROLE_KEYS.keys():
        raise ValueError("expected a number of ranks, or a section with dp, tp, engine_args and engine_env")
    parsed = {key: values.checked(key, _ROLE_KEYS[key], v) for key, v in given.items() if v is not None}
    return RoleConfig(**parsed)


def _models(value: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(value, (list, tuple)) or not all(isinstance(entry, Mapping) for entry in value):
        raise ValueError("expected a list whose entries each have `model` and that model's other settings")
    return tuple(_model_entry(entry, f"entry {number}") for number, entry in enumerate(value, 1))


def _model_entry(entry: Mapping[str, object], where: str) -> dict[str, Any]:
    given = {ALIASES.get(key, key): value for key, value in entry.items() if value is not None}
    if stray := [name for name in given if name not in MODEL_SETTINGS]:
        raise ValueError(f"{where}: {stray[0]} is not a setting of one model; move it out of the list")
    if "model" not in given:
        raise ValueError(f"{where} has no `model`; add it")
    if given.get("dp") == "auto":
        raise ValueError(f"{where}: dp cannot be auto, since the models share the devices; give a number")
    return {name: parse_setting(name, value, f"{where}: {name}") for name, value in given.items()}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A deployment's settings. Values may be given as text, as on the command line.

    Raises ConfigError for a value of the wrong kind. `make_plan` checks whether the layout is possible.
    """

    model: str = _model("HuggingFaceTB/SmolLM2-135M-Instruct", text, ENGINE | ROLLING | COMMON | CLIENT)
    """Hugging Face hub name, or a local path"""
    revision: str = _model("main", text, ENGINE | ROLLING | NOT_INHERITED)
    """branch, tag or commit on the hub, resolved once at start-up"""
    served_model_name: str | None = _model(
        None, values.one_or_more(text), ENGINE | ROLLING | COMMON | NOT_INHERITED | SEVERAL | CLIENT
    )
    """model name that clients use, and then any aliases (default: --model)"""
    model_aliases: tuple[str, ...] = _model((), list_of(text), REQUEST | NO_FLAG | NOT_INHERITED)
    """further names, which users give after the first in `served_model_name`"""
    download_dir: str | None = _model(None, values.text_or_off, ENGINE | ALSO_ENGINE_OPTION | EXTERNAL_ONLY)
    """folder to which an external engine's model is downloaded (default: the hub's cache)"""
    quantization: str | None = _model(None, text, ENGINE | ROLLING | COMMON)
    """int8 for the built-in engine on a CPU, or a method that the external engine knows"""
    max_model_len: int | None = _model(None, values.model_length, ENGINE | ROLLING | COMMON)
    """most tokens in a prompt and its answer together, such as 32k or auto (default: the model's limit;
    FastDeploy: 2048)"""
    fit_model_len: bool = _model(False, switch, ENGINE | EXTERNAL_ONLY | NO_FLAG)
    """whether `max_model_len` was given as auto, which leaves that None"""
    models: tuple[dict[str, Any], ...] = _model((), _models, SECRET | NO_FLAG | RANK_COUNT | NOT_INHERITED)
    """several models behind one endpoint; each entry may have any of a model's settings"""

    dp: int | Literal["auto"] = _layout("auto", _count_or_auto, LAYOUT | COMMON | SCALE | RANK_COUNT)
    """number of ranks (copies of the model) on all nodes"""
    min_dp: int | None = _layout(None, integer(0, MAX_RANKS), LAYOUT | COMMON)
    """let the number of ranks follow the load, from this up to --dp; 0 loads the model on demand"""
    target_queue_time: float = _layout(1.0, seconds, REQUEST)
    """with --min-dp: add ranks when requests wait for more seconds than this"""
    idle_timeout: float = _layout(300.0, seconds, REQUEST)
    """with --min-dp: stop a rank that has not been needed for this many seconds"""
    tp: int = _layout(1, _rank_count, LAYOUT | COMMON)
    """GPUs per rank, or cores per rank on a CPU"""
    pp: int = _layout(1, _rank_count, LAYOUT | COMMON)
    """pipeline stages; a copy of the model has tp * pp devices"""
    device: str = _layout("auto", values.device_kind, LAYOUT | COMMON)
    """cpu, gpu, or auto to use GPUs if possible"""
    device_ids: tuple[str, ...] = _layout((), list_of(text), LAYOUT | COMMON | SCALE)
    """GPUs or cores to use on this node (default: all visible)"""
    share_devices: bool = _layout(False, switch, LAYOUT)
    """let several ranks use one accelerator"""
    group_size: int | None = _layout(None, integer(1), LAYOUT)
    """number of ranks that start and restart together (default: 1)"""

    engine: str = _engine(AUTO_ENGINE, one_of(*KNOWN_ENGINES, AUTO_ENGINE), LAYOUT | COMMON)
    """paddle for the built-in engine, or an external one: vllm, fastdeploy, llama, command. auto takes an
    installed vLLM or FastDeploy if GPUs are visible, and llama for GGUF"""
    engine_bin: str | None = _engine(None, text, ENGINE | ROLLING | EXTERNAL_ONLY | COMMON)
    """an external engine's program (default: found on PATH)"""
    engine_args: tuple[str, ...] = _engine(
        (), values.words, ENGINE | ROLLING | EXTERNAL_ONLY | SECRET | ADDS_UP
    )
    """extra arguments for an external engine; arguments after -- are added to these"""
    engine_command: tuple[str, ...] = _engine((), values.words, ENGINE | EXTERNAL_ONLY | SECRET)
    """command line for --engine command; it may use {port}, {rank}, {devices}, {tp}, {model} and more"""
    engine_env: dict[str, str] = _engine({}, values.variables, ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG)
    """environment variables for an external engine"""
    engine_options: dict[str, Any] = _engine(
        {}, values.mapping, ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG | ADDS_UP
    )
    """an external engine's own options, such as the keys of a file that are not ours"""
    engine_api_key: str | None = _engine(None, values.token, ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG)
    """API key of external engines (default: a random one)"""
    engine_ports: tuple[int, int] | None = _engine(None, values.port_range, ENGINE | EXTERNAL_ONLY)
    """range of ports for external engines, as LOW-HIGH (default: 20000-31999)"""
    attach: tuple[str, ...] = _engine((), list_of(values.server_url), LAYOUT | SECRET | RANK_COUNT)
    """URLs of running servers to use as ranks"""
    max_num_seqs: int | None = _engine(None, integer(1), ENGINE | ROLLING | COMMON)
    """most sequences that a rank runs at once (default: 64, or an external engine's own)"""
    max_num_batched_tokens: int | None = _engine(None, values.token_count(1), ENGINE | ROLLING)
    """most tokens in one engine step (default: 256 on a CPU, 2048 on a GPU)"""
    reasoning_parser: str = _engine("auto", values.text_auto_or_off, REQUEST | ALSO_ENGINE_OPTION)
    """how reasoning is split from content: auto, off, or an external engine's parser, such as qwen3"""
    generation_config: str = _engine("auto", values.text_auto_or_off, REQUEST | ALSO_ENGINE_OPTION)
    """auto takes sampling defaults from the model's generation_config.json, and off does not"""

    host: str = _api("127.0.0.1", values.host, COMMON)
    """address that the API listens on"""
    port: int = _api(8000, integer(0, 65535), COMMON)
    """port that the API listens on; 0 picks a free one"""
    ports: tuple[int, ...] = _api((), list_of(values.port), RANK_COUNT)
    """run one API server per rank, on these ports"""
    rank_ports: tuple[int, ...] = _api((), list_of(integer(0, 65535)), NO_FLAG)
    """extra ports of the API, for ServerPool: a request on the Nth goes to rank N, if that is ready"""
    multi_api_server: bool = _api(False, switch)
    """run one API server per rank, on --port plus the rank"""
    api_server_count: int | None = _api(None, integer(1, 64))
    """number of API servers that share --port (default: one for every 4 ranks or 8 cores, whichever is
    fewer, and at most 8; with an external engine, one for every 2 ranks or 4 cores)"""
    root_path: str | None = _api(None, values.path_prefix, LIVE | OURS_WINS)
    """path under which a proxy offers the API"""
    routing: str = _api("cache-aware", one_of("cache-aware", "least-load", "round-robin"), REQUEST)
    """how a request's rank is chosen: cache-aware, least-load or round-robin"""
    max_concurrency: int = _api(4096, integer(1), LIVE)
    """most open sequences in the whole deployment; further requests get 429"""
    queue_timeout: float = _api(600.0, seconds, LIVE)
    """seconds that a request may wait for room on a rank before it gets 429"""
    key_weights: dict[str, float] = _api({}, values.weights, LIVE)
    """each key name's share of a full deployment, as NAME=N,...; any other name has 1"""
    max_body_bytes: int = _api(32 << 20, integer(1, MAX_BODY_BYTES), LIVE)
    """largest request body, in bytes; a larger one gets 413"""
    body_budget_bytes: int = _api(512 << 20, integer(1), LIVE)
    """most bytes that uploads, queued requests and unread answers hold; further large ones get 429"""
    translate_apis: bool = _api(True, switch, REQUEST)
    """serve the Responses and Messages APIs through chat, so that their streams can move to another rank;
    --no-translate-apis relays them to an engine that has those routes"""
    response_store_bytes: int = _api(1 << 30, integer(0), LIVE | ON_FOR_GOOD)
    """size of the store behind previous_response_id, in bytes; 0 turns it off"""
    admin_port: int | None = _api(None, integer(0, 65535))
    """second port of the API, which also has vLLM's control routes for a trainer (default: off)"""
    admin_host: str = _api("127.0.0.1", values.host)
    """address of --admin-port; beyond loopback it needs FD_DP_ADMIN_KEY or --no-auth"""
    api_extension: str | None = _api(None, text, NO_FLAG)
    """module:function that each API server calls with its app and its gateway, to add routes"""

    api_key: str | None = _access(None, values.one_or_more(values.token), LIVE | SECRET | SEVERAL | CLIENT)
    """key that clients must send, or several; FD_DP_API_KEY is safer"""
    more_api_keys: tuple[str, ...] = _access((), list_of(values.token), LIVE | SECRET | NO_FLAG)
    """further keys, which users give after the first in `api_key`"""
    api_key_file: str | None = _access(None, text, LIVE | COMMON)
    """file with one API key per line, each optionally after a name and a space"""
    admin_key: str | None = _access(None, values.token, SECRET | NO_FLAG)
    """key that a trainer must send to --admin-port"""
    no_auth: bool = _access(False, switch)
    """serve without a key beyond loopback, or under a host name that is not loopback's"""
    ssl_certfile: str | None = _access(None, text, LIVE | COMMON | OURS_WINS | ON_FOR_GOOD)
    """PEM file with the certificate chain; turns TLS on"""
    ssl_keyfile: str | None = _access(None, text, LIVE | COMMON | OURS_WINS)
    """PEM file with the private key (default: --ssl-certfile)"""
    ssl_ca_certs: str | None = _access(None, values.text_or_off, LIVE | OURS_WINS)
    """PEM file with the authorities of clients' certificates"""
    ssl_cert_reqs: int = _access(0, integer(0, 2), OURS_WINS)
    """clients' certificates: 0 ignored, 1 optional, 2 required"""
    ssl_ciphers: str | None = _access(None, values.text_or_off, OURS_WINS)
    """ciphers allowed with TLS 1.2, in OpenSSL's list format"""
    cors_origins: tuple[str, ...] = _access((), list_of(text), LIVE | OURS_WINS)
    """web origins that may call the API, or * for all"""
    cors_methods: tuple[str, ...] = _access(
        ("GET", "HEAD", "POST", "DELETE"), list_of(text), LIVE | OURS_WINS
    )
    """methods that pages of --cors-origins may use"""
    cors_headers: tuple[str, ...] = _access(("*",), list_of(text), LIVE | OURS_WINS)
    """headers that those pages may send"""
    cors_credentials: bool = _access(False, switch, LIVE | OURS_WINS)
    """let those pages send cookies and logins"""

    enable_expert_parallel: bool = _experts(False, switch, LAYOUT)
    """divide the model's experts among the ranks, instead of loading all of them in each. With --group-size,
    they are divided within each group"""
    expert_replicas: int = _experts(2, _rank_count, LAYOUT | BUILTIN_ONLY)
    """built-in engine with --enable-expert-parallel: ranks that hold each expert"""
    expert_port: int | None = _experts(None, values.port, LAYOUT | BUILTIN_ONLY)
    """built-in engine with --enable-expert-parallel: TCP port for the expert calls of other nodes; each rank
    adds its index (default: free ports)"""
    share_experts: bool = _experts(False, switch, LAYOUT)
    """have vLLM's ranks each hold a slice of every expert (default: only for `serve MODEL` with a
    mixture-of-experts model, as in `vllm serve`)"""

    nnodes: int = _nodes(1, _rank_count, COMMON)
    """number of nodes that the ranks are divided among"""
    node_rank: int = _nodes(0, integer(0), COMMON)
    """this node's number; node 0 is the head"""
    own_ranks: tuple[int, ...] | None = _nodes(None, list_of(integer(0, MAX_RANKS - 1)), NO_FLAG)
    """the ranks that this launcher runs, on Ray; empty for a head that only serves the API"""
    head: str | None = _nodes(None, values.address, COMMON)
    """HOST:PORT where the head node listens for the other nodes' launchers"""
    head_timeout: float = _nodes(600.0, values.seconds_or_off, LIVE)
    """seconds that a worker node keeps running without its head, or off, the default with --serve-api"""
    advertise_host: str | None = _nodes(None, values.host)
    """address at which other nodes can reach this one"""
    cluster_secret_file: str | None = _nodes(None, text)
    """file with the secret that all nodes share"""
    cluster_secret: str | None = _nodes(None, values.secret, SECRET | NO_FLAG)
    """the secret itself; other users could read a flag in the process list"""
    serve_api: bool = _nodes(False, switch)
    """also serve the API on a node that joins a head"""
    store_port: int | None = _nodes(None, values.port)
    """port where other nodes look up this node's stored responses (default: a free one)"""
    probe_port: int | None = _nodes(None, values.port)
    """port where the launcher itself answers /live and /health"""

    prefill: RoleConfig | None = _splitwise(None, _role, LAYOUT | COMMON | ROLE | RANK_COUNT)
    """number of prefill ranks; needs --decode"""
    decode: RoleConfig | None = _splitwise(None, _role, LAYOUT | COMMON | ROLE)
    """number of decode ranks; needs --prefill"""
    splitwise_role: str = _splitwise("mixed", one_of("mixed", "prefill", "decode"), LAYOUT)
    """role of this launcher's ranks: mixed, prefill or decode"""
    min_prefill_tokens: int = _splitwise(64, integer(1), REQUEST)
    """use a prefill rank only for prompts with at least this many uncached tokens"""
    cache_transfer_protocol: tuple[str, ...] = _splitwise((), list_of(one_of("ipc", "tcp", "rdma")), ENGINE)
    """transports allowed for KV transfers: ipc, tcp, rdma"""
    pd_comm_port: tuple[int, ...] = _splitwise((), list_of(values.port), LAYOUT)
    """ports where prefill and decode ranks talk: one per rank, or only the first rank's"""
    rdma_comm_ports: tuple[int, ...] = _splitwise((), list_of(values.port), LAYOUT)
    """ports for KV transfers, one per device of each rank"""

    kernels: str = _builtin("tuned", one_of("tuned", "plain"), ENGINE | ROLLING | BUILTIN_ONLY)
    """CPU kernels: tuned (compiled for this CPU) or plain (Paddle's own)"""
    kv_cache_tokens: int | None = _builtin(None, values.token_count(16), ENGINE | ROLLING | BUILTIN_ONLY)
    """size of each rank's KV cache, in tokens (default: from free memory)"""
    speculative_tokens: int = _builtin(7, values.integer(0, 32), ENGINE | ROLLING | BUILTIN_ONLY)
    """most tokens to guess ahead from the context, which changes no answer; 0 is off"""
    host_cache_tokens: int | None = _builtin(None, values.token_count(0), ENGINE | ROLLING | BUILTIN_ONLY)
    """size of each rank's second KV cache in host memory, in tokens; 0 is off (default: from free memory)"""
    cache_dir: str | None = _builtin(None, text, ENGINE | BUILTIN_ONLY)
    """folder for packed weights and compiled kernels (default: ~/.cache/fastdeploy_dp)"""

    engine_worker_queue_port: tuple[int, ...] = _fastdeploy((), list_of(values.port), LAYOUT)
    """one port per rank: FastDeploy's worker queue, or else where a worker node's rank takes requests"""
    cache_queue_port: tuple[int, ...] = _fastdeploy((), list_of(values.port), LAYOUT)
    """FastDeploy's cache queue ports, one per rank"""
    scheduler_name: str = _fastdeploy("local", one_of("local", "global", "splitwise", "dp"), LAYOUT)
    """FastDeploy's scheduler: local, global, splitwise or dp"""

    relay_only: bool = _failover(False, switch, ENGINE | EXTERNAL_ONLY)
    """never continue an external engine's stream on another rank"""
    tool_call_hold: float | None = _failover(None, values.seconds_or_off, ENGINE | EXTERNAL_ONLY)
    """most seconds that an external engine's tool call is held back, so that its stream can move to another
    rank; 0 never holds (default: until the call is whole)"""
    add_seeds: bool = _failover(True, switch, REQUEST)
    """give a seed to an external engine's stream if only a replay could move it"""
    vllm_plugin: str = _failover("auto", values.auto_or_switch, ENGINE | EXTERNAL_ONLY)
    """on, off or auto: load our plugin into vLLM, so that streams with a schema or an image can move. auto
    goes on without it if it does not work"""

    log_dir: str | None = _logs(None, text, COMMON)
    """log folder (default: under ~/.local/state/fastdeploy_dp)"""
    log_format: str = _logs("text", one_of("text", "json"), LIVE)
    """form of log lines: text or json"""
    otlp_traces_endpoint: str | None = _logs(None, values.url_or_off, LIVE | ALSO_ENGINE_OPTION)
    """URL of the OTLP receiver for OpenTelemetry spans (default: off)"""

    min_ready_ranks: int | None = _supervision(None, integer(1), LIVE | NOT_INHERITED)
    """number of ranks that must be ready before serving begins (default: all)"""
    start_concurrency: int | None = _supervision(None, integer(1), LIVE)
    """most ranks that load at once (default: all)"""
    crash_budget: int = _supervision(5, integer(1), LIVE)
    """failed starts in a row before a rank is marked failed"""
    retry_interval: float = _supervision(60.0, seconds, LIVE)
    """seconds between attempts to start a failed rank"""
    startup_timeout: float = _supervision(1800.0, seconds, LIVE | CLIENT)
    """seconds that a rank may take to get ready"""
    stall_timeout: float = _supervision(60.0, seconds, ENGINE | LIVE)
    """seconds without progress before a process is replaced"""
    drain_timeout: float = _supervision(120.0, seconds, LIVE)
    """seconds that open requests get to finish after SIGTERM"""
    failover_timeout: float = _supervision(600.0, seconds, LIVE)
    """seconds that a request waits while no rank is ready"""

    def __post_init__(self) -> None:
        problems = Problems()
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is setting.default:
                continue
            with problems.collect():
                parsed = default_of(setting.name) if value is None else parse_setting(setting.name, value)
                object.__setattr__(self, setting.name, parsed)
        problems.raise_any()
        for first, others in (("served_model_name", "model_aliases"), ("api_key", "more_api_keys")):
            if isinstance(several := getattr(self, first), tuple):
                object.__setattr__(self, first, several[0])
                object.__setattr__(self, others, several[1:])
        if self.max_model_len == values.FIT_LENGTH:
            object.__setattr__(self, "max_model_len", None)
            object.__setattr__(self, "fit_model_len", True)
        if self.is_external and self.engine != "command":  # whose flags we cannot know
            named = {name: getattr(self, name) for name in ALSO_ENGINE_OPTIONS}
            given = {name: value for name, value in named.items() if value not in (None, "auto", "off")}
            object.__setattr__(self, "engine_options", self.engine_options | given)

    @property
    def is_external(self) -> bool:
        """Whether ranks forward requests to another program's server and not to the built-in engine."""
        return self.engine in EXTERNAL_ENGINES or bool(self.attach)

    @property
    def spreads_experts(self) -> bool:
        """Whether the ranks of a group hold the experts between them, in either of the two ways."""
        return self.enable_expert_parallel or self.share_experts

    @property
    def names(self) -> tuple[str, ...]:
        """The names that clients may use for the model, the main one first."""
        return tuple(dict.fromkeys([self.served_model_name or self.model, *self.model_aliases]))

    @property
    def may_use_accelerators(self) -> bool:
        return any(model.device != "cpu" for model in model_configs(self))

    @property
    def engine_traits(self) -> EngineTraits:
        return KNOWN_ENGINES[BUILTIN_ENGINE if self.engine == AUTO_ENGINE else self.engine]


SETTINGS = {setting.name: setting for setting in fields(Config)}


def settings_with(traits: int) -> tuple[str, ...]:
    """The names of the settings that have any of these traits."""
    return tuple(name for name, setting in SETTINGS.items() if setting.metadata["traits"] & traits)


MODEL_SETTINGS = settings_with(LAYOUT | ENGINE | REQUEST)
ENGINE_SETTINGS = settings_with(ENGINE)
ROLLED_SETTINGS = settings_with(ENGINE | ROLE)
SCALE_SETTINGS = settings_with(SCALE)
LIVE_SETTINGS = settings_with(LIVE)
ALSO_ENGINE_OPTIONS = settings_with(ALSO_ENGINE_OPTION)


def has_trait(name: str, traits: int) -> bool:
    return bool(SETTINGS[name].metadata["traits"] & traits)


@cache
def help_texts() -> dict[str, str]:
    """By setting. They are read from this file, because Python does not keep the text below a field."""
    module = ast.parse(Path(__file__).read_bytes())
    config = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "Config")
    return {
        ast.unparse(node.target): " ".join(ast.literal_eval(below.value).split())
        for node, below in pairwise(config.body)
        if isinstance(node, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def default_of(name: str) -> object:
    return {} if SETTINGS[name].default is MISSING else SETTINGS[name].default


def parse_setting(name: str, value: object, origin: str | None = None) -> Any:
    """Raises ConfigError naming `origin`, the variable or line that gave the value, or the flag."""
    quote = not has_trait(name, SECRET | ROLE)  # a role's section holds its engine's arguments and variables
    return values.checked(origin or flag(name), SETTINGS[name].metadata["parse"], value, quote=quote)


class Given(NamedTuple):
    """One value from any source, which need not be parsed yet."""

    name: str
    value: Any
    origin: str  # the flag, variable or line, for messages

    def parsed(self) -> Any:
        """Raises ConfigError."""
        if self.value is True and SETTINGS[self.name].type is not bool:
            raise ConfigError(f"{self.origin} needs a value")
        return parse_setting(*self)


def model_configs(cfg: Config) -> list[Config]:
    """A Config for each entry of `models`, or else `cfg` itself. Raises ConfigError."""
    if not cfg.models:
        return [cfg]
    if cfg.models[1:] and (cfg.head or cfg.nnodes > 1):
        raise ConfigError("several models cannot be combined with --head; give each model a deployment")
    configs = [_entry_config(cfg, entry) for entry in cfg.models]
    name, count = Counter(name for each in configs for name in each.names).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"models: {count} entries are named {name}; give each its own served_model_name")
    return configs


def _entry_config(cfg: Config, entry: dict[str, Any]) -> Config:
    """Settings outside the list are defaults for each entry, except for those that identify a model."""
    not_inherited = dict.fromkeys(settings_with(NOT_INHERITED))
    options = cfg.engine_options | entry.get("engine_options", {})
    model = Config(**{**vars(cfg), **not_inherited, **entry, "engine_options": options})
    # One rank, so that adding a model never changes the size of another.
    return replace(model, dp=1) if model.dp == "auto" and not (model.attach or model.prefill) else model

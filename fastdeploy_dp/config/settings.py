"""Declares every setting once. Flags, variables and YAML keys are all derived from the fields of Config."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any, Literal

from fastdeploy_dp.config import values
from fastdeploy_dp.config.values import integer, list_of, one_of, seconds, switch, text
from fastdeploy_dp.errors import Problems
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

# The traits of a setting. The first four say whose it is, and what a change of it takes. A setting with none
# of them is the whole deployment's, and needs a full restart.
LAYOUT = 1 << 0  # a model's; it decides the model's part of the plan
ENGINE = 1 << 1  # a model's; a change restarts its ranks
REQUEST = 1 << 2  # a model's; only API servers act on it, so a change applies at once
LIVE = 1 << 3  # the deployment's; a change applies at once
ROLLING = 1 << 4  # `restart --rolling` takes it as a flag
ALSO_ENGINE_OPTION = 1 << 5  # external engines have an option of this name, and get the setting as that
BUILTIN_ONLY = 1 << 6
EXTERNAL_ONLY = 1 << 7
COMMON = 1 << 8  # --help shows it; the others are under --help-all
SECRET = 1 << 9  # its value may hold a secret, and is never shown
NO_FLAG = 1 << 10  # it is only a variable and a YAML key


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(
    section: str, default: object, parse: Callable[[object], object], about: str, traits: int = 0
) -> Any:
    """A field, with `about` as its help text under the heading `section`."""
    metadata = {"section": section, "parse": parse, "about": about, "traits": traits}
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


@dataclass(frozen=True)
class RoleConfig:
    """The settings of the prefill ranks or of the decode ranks, when one launcher runs both."""

    dp: int = 1
    tp: int | None = None
    engine_args: tuple[str, ...] = field(default=(), repr=False)  # appended to Config.engine_args
    engine_env: dict[str, str] = field(default_factory=dict, repr=False, hash=False)


_ROLE_KEYS: dict[str, Callable[[object], Any]] = {
    "dp": integer(1, MAX_RANKS),
    "tp": integer(1, MAX_RANKS),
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
    return RoleConfig(**{key: _ROLE_KEYS[key](item) for key, item in given.items() if item is not None})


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

    model: str = _model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        text,
        "Hugging Face hub name, or a local path",
        ENGINE | ROLLING | COMMON,
    )
    revision: str = _model(
        "main", text, "branch, tag or commit on the hub, resolved once at start-up", ENGINE | ROLLING
    )
    served_model_name: str | None = _model(
        None,
        values.one_or_more(text),
        "model name that clients use, and then any aliases (default: --model)",
        ENGINE | ROLLING | COMMON,
    )
    model_aliases: tuple[str, ...] = _model(
        (),
        list_of(text),
        "further names, which users give after the first in `served_model_name`",
        REQUEST | NO_FLAG,
    )
    download_dir: str | None = _model(
        None,
        values.text_or_off,
        "folder to which an external engine's model is downloaded (default: the hub's cache)",
        ENGINE | ALSO_ENGINE_OPTION | EXTERNAL_ONLY,
    )
    quantization: str | None = _model(
        None,
        text,
        "int8 for the built-in engine on a CPU, or a method that the external engine knows",
        ENGINE | ROLLING | COMMON,
    )
    max_model_len: int | None = _model(
        None,
        values.model_length,
        "most tokens in a prompt and its answer together, such as 32k or auto "
        "(default: the model's limit; FastDeploy: 2048)",
        ENGINE | ROLLING | COMMON,
    )
    fit_model_len: bool = _model(
        False,
        switch,
        "whether `max_model_len` was given as auto, which leaves that None",
        ENGINE | EXTERNAL_ONLY | NO_FLAG,
    )
    models: tuple[dict[str, Any], ...] = _model(
        (),
        _models,
        "several models behind one endpoint; each entry may have any of a model's settings",
        SECRET | NO_FLAG,
    )

    dp: int | Literal["auto"] = _layout(
        "auto",
        values.or_auto(integer(1, MAX_RANKS)),
        "number of ranks (copies of the model) on all nodes",
        LAYOUT | COMMON,
    )
    tp: int = _layout(1, integer(1, MAX_RANKS), "GPUs per rank, or cores per rank on a CPU", LAYOUT | COMMON)
    pp: int = _layout(
        1, integer(1, MAX_RANKS), "pipeline stages; a copy of the model has tp * pp devices", LAYOUT | COMMON
    )
    device: str = _layout(
        "auto", values.device_kind, "cpu, gpu, or auto to use GPUs if possible", LAYOUT | COMMON
    )
    device_ids: tuple[str, ...] = _layout(
        (), list_of(text), "GPUs or cores to use on this node (default: all visible)", LAYOUT | COMMON
    )
    share_devices: bool = _layout(False, switch, "let several ranks use one accelerator", LAYOUT)
    group_size: int | None = _layout(
        None, integer(1), "number of ranks that start and restart together (default: 1)", LAYOUT
    )

    engine: str = _engine(
        AUTO_ENGINE,
        one_of(*KNOWN_ENGINES, AUTO_ENGINE),
        f"{BUILTIN_ENGINE} for the built-in engine, or an external one: {', '.join(EXTERNAL_ENGINES)}. "
        f"{AUTO_ENGINE} takes an installed vLLM or FastDeploy if GPUs are visible, and llama for GGUF",
        LAYOUT | COMMON,
    )
    engine_bin: str | None = _engine(
        None,
        text,
        "an external engine's program (default: found on PATH)",
        ENGINE | ROLLING | EXTERNAL_ONLY | COMMON,
    )
    engine_args: tuple[str, ...] = _engine(
        (),
        values.words,
        "extra arguments for an external engine; arguments after -- are added to these",
        ENGINE | ROLLING | EXTERNAL_ONLY | SECRET,
    )
    engine_command: tuple[str, ...] = _engine(
        (),
        values.words,
        "command line for --engine command; it may use {port}, {rank}, {devices}, {tp}, {model} and more",
        ENGINE | EXTERNAL_ONLY | SECRET,
    )
    engine_env: dict[str, str] = _engine(
        {},
        values.variables,
        "environment variables for an external engine",
        ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG,
    )
    engine_options: dict[str, Any] = _engine(
        {},
        values.mapping,
        "an external engine's own options, such as the keys of a file that are not ours",
        ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG,
    )
    engine_api_key: str | None = _engine(
        None,
        values.token,
        "API key of external engines (default: a random one)",
        ENGINE | EXTERNAL_ONLY | SECRET | NO_FLAG,
    )
    engine_ports: tuple[int, int] | None = _engine(
        None,
        values.port_range,
        "range of ports for external engines, as LOW-HIGH (default: 20000-31999)",
        ENGINE | EXTERNAL_ONLY,
    )
    attach: tuple[str, ...] = _engine(
        (), list_of(values.server_url), "URLs of running servers to use as ranks", LAYOUT | SECRET
    )
    max_num_seqs: int | None = _engine(
        None,
        integer(1),
        "most sequences that a rank runs at once (default: 64, or an external engine's own)",
        ENGINE | ROLLING | COMMON,
    )
    max_num_batched_tokens: int | None = _engine(
        None,
        values.token_count(1),
        "most tokens in one engine step (default: 256 on a CPU, 2048 on a GPU)",
        ENGINE | ROLLING,
    )
    reasoning_parser: str = _engine(
        "auto",
        values.text_auto_or_off,
        "how reasoning is split from content: auto, off, or an external engine's parser, such as qwen3",
        REQUEST | ALSO_ENGINE_OPTION,
    )
    generation_config: str = _engine(
        "auto",
        values.text_auto_or_off,
        "auto takes sampling defaults from the model's generation_config.json, and off does not",
        REQUEST | ALSO_ENGINE_OPTION,
    )

    host: str = _api("127.0.0.1", values.host, "address that the API listens on", COMMON)
    port: int = _api(8000, integer(0, 65535), "port that the API listens on; 0 picks a free one", COMMON)
    ports: tuple[int, ...] = _api((), list_of(values.port), "run one API server per rank, on these ports")
    rank_ports: tuple[int, ...] = _api(
        (),
        list_of(integer(0, 65535)),
        "extra ports of the API, for ServerPool: a request on the Nth goes to rank N, if that is ready",
        NO_FLAG,
    )
    multi_api_server: bool = _api(False, switch, "run one API server per rank, on --port plus the rank")
    api_server_count: int | None = _api(
        None, integer(1, 64), "number of API servers that share --port (default: one per 4 ranks and 8 cores)"
    )
    root_path: str | None = _api(None, values.path_prefix, "path under which a proxy offers the API", LIVE)
    routing: str = _api(
        "cache-aware",
        one_of("cache-aware", "least-load", "round-robin"),
        "how a request's rank is chosen: cache-aware, least-load or round-robin",
        REQUEST,
    )
    max_concurrency: int = _api(
        4096, integer(1), "most open sequences in the whole deployment; further requests get 429", LIVE
    )
    max_body_bytes: int = _api(
        32 << 20, integer(1, MAX_BODY_BYTES), "largest request body, in bytes; a larger one gets 413", LIVE
    )
    body_budget_bytes: int = _api(
        512 << 20,
        integer(1),
        "most bytes that arriving requests and unread answers hold together; further large ones get 429",
        LIVE,
    )
    translate_apis: bool = _api(
        True,
        switch,
        "serve the Responses and Messages APIs through chat, so that their streams can move to another rank; "
        "--no-translate-apis relays them to an engine that has those routes",
        REQUEST,
    )
    response_store_bytes: int = _api(
        1 << 30, integer(0), "size of the store behind previous_response_id, in bytes; 0 turns it off", LIVE
    )
    api_extension: str | None = _api(
        None,
        text,
        "module:function that each API server calls with its app and its gateway, to add routes",
        NO_FLAG,
    )

    api_key: str | None = _access(
        None,
        values.one_or_more(values.token),
        "key that clients must send, or several; FD_DP_API_KEY is safer",
        LIVE | SECRET,
    )
    more_api_keys: tuple[str, ...] = _access(
        (),
        list_of(values.token),
        "further keys, which users give after the first in `api_key`",
        LIVE | SECRET | NO_FLAG,
    )
    api_key_file: str | None = _access(
        None, text, "file with one API key per line, each optionally after a name and a space", LIVE | COMMON
    )
    no_auth: bool = _access(
        False, switch, "serve without a key beyond loopback, or under a host name that is not loopback's"
    )
    ssl_certfile: str | None = _access(
        None, text, "PEM file with the certificate chain; turns TLS on", LIVE | COMMON
    )
    ssl_keyfile: str | None = _access(
        None, text, "PEM file with the private key (default: --ssl-certfile)", LIVE | COMMON
    )
    ssl_ca_certs: str | None = _access(
        None, values.text_or_off, "PEM file with the authorities of clients' certificates", LIVE
    )
    ssl_cert_reqs: int = _access(0, integer(0, 2), "clients' certificates: 0 ignored, 1 optional, 2 required")
    ssl_ciphers: str | None = _access(
        None, values.text_or_off, "ciphers allowed with TLS 1.2, in OpenSSL's list format"
    )
    cors_origins: tuple[str, ...] = _access(
        (), list_of(text), "web origins that may call the API, or * for all", LIVE
    )
    cors_methods: tuple[str, ...] = _access(
        ("GET", "HEAD", "POST", "DELETE"), list_of(text), "methods that pages of --cors-origins may use", LIVE
    )
    cors_headers: tuple[str, ...] = _access(("*",), list_of(text), "headers that those pages may send", LIVE)
    cors_credentials: bool = _access(False, switch, "let those pages send cookies and logins", LIVE)

    enable_expert_parallel: bool = _experts(
        False,
        switch,
        "have an external engine spread its experts over a group of ranks: all ranks, or --group-size",
        LAYOUT,
    )
    expert_replicas: int = _experts(
        2,
        integer(1, MAX_RANKS),
        "built-in engine with --enable-expert-parallel: ranks that hold each expert",
        LAYOUT | BUILTIN_ONLY,
    )
    expert_port: int | None = _experts(
        None,
        values.port,
        "built-in engine with --enable-expert-parallel: TCP port for the expert calls of other nodes; "
        "each rank adds its index (default: free ports)",
        LAYOUT | BUILTIN_ONLY,
    )
    share_experts: bool = _experts(
        False,
        switch,
        "have vLLM's ranks each hold a slice of every expert (default: only for `serve MODEL` with a "
        "mixture-of-experts model, as in `vllm serve`)",
        LAYOUT,
    )

    nnodes: int = _nodes(1, integer(1, MAX_RANKS), "number of nodes that the ranks are divided among", COMMON)
    node_rank: int = _nodes(0, integer(0), "this node's number; node 0 is the head", COMMON)
    own_ranks: tuple[int, ...] | None = _nodes(
        None,
        list_of(integer(0, MAX_RANKS - 1)),
        "the ranks that this launcher runs, on Ray; empty for a head that only serves the API",
        NO_FLAG,
    )
    head: str | None = _nodes(
        None, values.address, "HOST:PORT where the head node listens for the other nodes' launchers", COMMON
    )
    head_timeout: float = _nodes(
        600.0,
        values.seconds_or_off,
        "seconds that a worker node keeps running without its head, or off, the default with --serve-api",
        LIVE,
    )
    advertise_host: str | None = _nodes(None, values.host, "address at which other nodes can reach this one")
    cluster_secret_file: str | None = _nodes(None, text, "file with the secret that all nodes share")
    cluster_secret: str | None = _nodes(
        None,
        values.secret,
        "the secret itself; other users could read a flag in the process list",
        SECRET | NO_FLAG,
    )
    serve_api: bool = _nodes(False, switch, "also serve the API on a node that joins a head")
    store_port: int | None = _nodes(
        None, values.port, "port where other nodes look up this node's stored responses (default: a free one)"
    )
    probe_port: int | None = _nodes(
        None, values.port, "port where the launcher itself answers /live and /health"
    )

    prefill: RoleConfig | None = _splitwise(
        None, _role, "number of prefill ranks; needs --decode", LAYOUT | COMMON
    )
    decode: RoleConfig | None = _splitwise(
        None, _role, "number of decode ranks; needs --prefill", LAYOUT | COMMON
    )
    splitwise_role: str = _splitwise(
        "mixed",
        one_of("mixed", "prefill", "decode"),
        "role of this launcher's ranks: mixed, prefill or decode",
        LAYOUT,
    )
    min_prefill_tokens: int = _splitwise(
        64, integer(1), "use a prefill rank only for prompts with at least this many uncached tokens", REQUEST
    )
    cache_transfer_protocol: tuple[str, ...] = _splitwise(
        (),
        list_of(one_of("ipc", "tcp", "rdma")),
        "transports allowed for KV transfers: ipc, tcp, rdma",
        ENGINE,
    )
    pd_comm_port: tuple[int, ...] = _splitwise(
        (),
        list_of(values.port),
        "ports where prefill and decode ranks talk: one per rank, or only the first rank's",
        LAYOUT,
    )
    rdma_comm_ports: tuple[int, ...] = _splitwise(
        (), list_of(values.port), "ports for KV transfers, one per device of each rank", LAYOUT
    )

    kernels: str = _builtin(
        "tuned",
        one_of("tuned", "plain"),
        "CPU kernels: tuned (compiled for this CPU) or plain (Paddle's own)",
        ENGINE | ROLLING | BUILTIN_ONLY,
    )
    kv_cache_tokens: int | None = _builtin(
        None,
        values.token_count(16),
        "size of each rank's KV cache, in tokens (default: from free memory)",
        ENGINE | ROLLING | BUILTIN_ONLY,
    )
    host_cache_tokens: int | None = _builtin(
        None,
        values.token_count(0),
        "size of each rank's second KV cache in host memory, in tokens; 0 is off (default: from free memory)",
        ENGINE | ROLLING | BUILTIN_ONLY,
    )
    cache_dir: str | None = _builtin(
        None,
        text,
        "folder for packed weights and compiled kernels (default: ~/.cache/fastdeploy_dp)",
        ENGINE | BUILTIN_ONLY,
    )

    engine_worker_queue_port: tuple[int, ...] = _fastdeploy(
        (),
        list_of(values.port),
        "one port per rank: FastDeploy's worker queue, or else where a worker node's rank takes requests",
        LAYOUT,
    )
    cache_queue_port: tuple[int, ...] = _fastdeploy(
        (), list_of(values.port), "FastDeploy's cache queue ports, one per rank", LAYOUT
    )
    scheduler_name: str = _fastdeploy(
        "local",
        one_of("local", "global", "splitwise", "dp"),
        "FastDeploy's scheduler: local, global, splitwise or dp",
        LAYOUT,
    )

    relay_only: bool = _failover(
        False, switch, "never continue an external engine's stream on another rank", ENGINE | EXTERNAL_ONLY
    )
    tool_call_hold: float | None = _failover(
        None,
        values.seconds_or_off,
        "most seconds that an external engine's tool call is held back, so that its stream can move to "
        "another rank; 0 never holds (default: until the call is whole)",
        ENGINE | EXTERNAL_ONLY,
    )
    add_seeds: bool = _failover(
        True, switch, "give a seed to an external engine's stream if only a replay could move it", REQUEST
    )
    vllm_plugin: str = _failover(
        "auto",
        values.auto_or_switch,
        "on, off or auto: load our plugin into vLLM, so that streams with a schema or an image can move. "
        "auto goes on without it if it does not work",
        ENGINE | EXTERNAL_ONLY,
    )

    log_dir: str | None = _logs(
        None, text, "log folder (default: under ~/.local/state/fastdeploy_dp)", COMMON
    )
    log_format: str = _logs("text", one_of("text", "json"), "form of log lines: text or json", LIVE)
    otlp_traces_endpoint: str | None = _logs(
        None,
        values.url_or_off,
        "URL of the OTLP receiver for OpenTelemetry spans (default: off)",
        LIVE | ALSO_ENGINE_OPTION,
    )

    min_ready_ranks: int | None = _supervision(
        None, integer(1), "number of ranks that must be ready before serving begins (default: all)", LIVE
    )
    start_concurrency: int | None = _supervision(
        None, integer(1), "most ranks that load at once (default: all)", LIVE
    )
    crash_budget: int = _supervision(
        5, integer(1), "failed starts in a row before a rank is marked failed", LIVE
    )
    retry_interval: float = _supervision(
        60.0, seconds, "seconds between attempts to start a failed rank", LIVE
    )
    startup_timeout: float = _supervision(1800.0, seconds, "seconds that a rank may take to get ready", LIVE)
    stall_timeout: float = _supervision(
        60.0, seconds, "seconds without progress before a process is replaced", ENGINE | LIVE
    )
    drain_timeout: float = _supervision(
        120.0, seconds, "seconds that open requests get to finish after SIGTERM", LIVE
    )
    failover_timeout: float = _supervision(
        600.0, seconds, "seconds that a request waits while no rank is ready", LIVE
    )

    def __post_init__(self) -> None:
        problems = Problems()
        for setting in fields(self):
            value = getattr(self, setting.name)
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
    def engine_traits(self) -> EngineTraits:
        return KNOWN_ENGINES[BUILTIN_ENGINE if self.engine == AUTO_ENGINE else self.engine]


SETTINGS = {setting.name: setting for setting in fields(Config)}


def settings_with(traits: int) -> tuple[str, ...]:
    """The names of the settings that have any of these traits."""
    return tuple(name for name, setting in SETTINGS.items() if setting.metadata["traits"] & traits)


MODEL_SETTINGS = settings_with(LAYOUT | ENGINE | REQUEST)
ENGINE_SETTINGS = settings_with(ENGINE)
REQUEST_SETTINGS = settings_with(REQUEST)
ROLLING_SETTINGS = settings_with(ROLLING)
LIVE_SETTINGS = settings_with(LIVE)
ALSO_ENGINE_OPTIONS = settings_with(ALSO_ENGINE_OPTION)


def default_of(name: str) -> object:
    return {} if SETTINGS[name].default is MISSING else SETTINGS[name].default


def parse_setting(name: str, value: object, origin: str | None = None) -> Any:
    """Raises ConfigError naming `origin`, the variable or line that gave the value, or the flag."""
    setting = SETTINGS[name]
    return values.checked(origin or flag(name), setting.metadata["parse"], value, quote=setting.repr)

"""Declares every setting once. Flags, variables and YAML keys are all derived from the fields of Config."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from fastdeploy_dp.config import values
from fastdeploy_dp.config.values import integer, list_of, one_of, port, seconds, switch, text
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
# The settings that a rolling restart may change. None of them affects the layout or a listening socket.
ROLLING_SETTINGS = (
    "model",
    "revision",
    "served_model_name",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "host_cache_tokens",
    "kernels",
    "quantization",
    "engine_bin",
    "engine_args",
)
# External engines have options of the same names, and get these settings as such.
ALSO_ENGINE_OPTIONS = ("reasoning_parser", "generation_config", "otlp_traces_endpoint", "download_dir")
# A model's settings fall into three kinds. A change to one of these needs a restart of its ranks:
ENGINE_SETTINGS = (
    *ROLLING_SETTINGS,
    *("engine_command", "engine_env", "engine_options", "engine_ports", "engine_api_key", "vllm_plugin"),
    *("relay_only", "tool_call_hold", "cache_dir", "cache_transfer_protocol", "stall_timeout"),
    *("download_dir", "fit_model_len"),
)
# Only API servers act on these:
REQUEST_SETTINGS = (
    *("model_aliases", "routing", "min_prefill_tokens", "add_seeds", "translate_apis"),
    *("reasoning_parser", "generation_config"),
)
# These decide its part of the plan:
LAYOUT_SETTINGS = (
    *("engine", "attach", "dp", "tp", "device", "device_ids", "share_devices", "group_size"),
    *("enable_expert_parallel", "splitwise_role", "prefill", "decode", "scheduler_name"),
    *("expert_replicas", "expert_port", "pp", "share_experts"),
    *("rdma_comm_ports", "pd_comm_port", "engine_worker_queue_port", "cache_queue_port"),
)
MODEL_SETTINGS = (*ENGINE_SETTINGS, *REQUEST_SETTINGS, *LAYOUT_SETTINGS)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(default: object, parse: Callable[[object], object], about: str, *, secret: bool = False) -> Any:
    """A field that is also a flag, with `about` as its help text. A secret's value is never shown."""
    return field(default=default, repr=not secret, metadata={"parse": parse, "about": about})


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


@dataclass(frozen=True)
class Config:
    """A deployment's settings. Values may be given as text, as on the command line.

    Raises ConfigError for a value of the wrong kind. `make_plan` checks whether the layout is possible.
    """

    model: str = _setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", text, "Hugging Face hub name, or a local path"
    )
    revision: str = _setting("main", text, "branch, tag or commit on the hub, resolved once at start-up")
    served_model_name: str | None = _setting(
        None, values.one_or_more(text), "model name that clients use, and then any aliases (default: --model)"
    )

    dp: int | Literal["auto"] = _setting(
        "auto", values.or_auto(integer(1, MAX_RANKS)), "number of ranks (copies of the model) on all nodes"
    )
    tp: int = _setting(1, integer(1, MAX_RANKS), "GPUs per rank, or cores per rank on a CPU")
    device: str = _setting("auto", values.device_kind, "cpu, gpu, or auto to use GPUs if possible")
    device_ids: tuple[str, ...] = _setting(
        (), list_of(text), "GPUs or cores to use on this node (default: all visible)"
    )
    share_devices: bool = _setting(False, switch, "let several ranks use one accelerator")
    group_size: int | None = _setting(
        None, integer(1), "number of ranks that start and restart together (default: 1)"
    )
    enable_expert_parallel: bool = _setting(
        False,
        switch,
        "have an external engine spread its experts over a group of ranks: all ranks, or --group-size",
    )
    nnodes: int = _setting(1, integer(1, MAX_RANKS), "number of nodes that the ranks are divided among")
    node_rank: int = _setting(0, integer(0), "this node's number; node 0 is the head")
    # The numbers of the ranks that this launcher runs. ServerPool sets it on Ray, where launchers run
    # different numbers of ranks. An empty tuple makes a head that only serves the API.
    own_ranks: tuple[int, ...] | None = field(
        default=None, metadata={"parse": list_of(integer(0, MAX_RANKS - 1))}
    )

    splitwise_role: str = _setting(
        "mixed",
        one_of("mixed", "prefill", "decode"),
        "role of this launcher's ranks: mixed, prefill or decode",
    )
    prefill: RoleConfig | None = _setting(None, _role, "number of prefill ranks; needs --decode")  # noqa: RUF009
    decode: RoleConfig | None = _setting(None, _role, "number of decode ranks; needs --prefill")  # noqa: RUF009
    rdma_comm_ports: tuple[int, ...] = _setting(
        (), list_of(port), "ports for KV transfers, one per device of each rank"
    )
    pd_comm_port: tuple[int, ...] = _setting(
        (), list_of(port), "ports where prefill and decode ranks talk: one per rank, or only the first rank's"
    )
    engine_worker_queue_port: tuple[int, ...] = _setting(
        (),
        list_of(port),
        "one port per rank: FastDeploy's worker queue, or else where a worker node's rank takes requests",
    )
    cache_queue_port: tuple[int, ...] = _setting(
        (), list_of(port), "FastDeploy's cache queue ports, one per rank"
    )
    scheduler_name: str = _setting(
        "local",
        one_of("local", "global", "splitwise", "dp"),
        "FastDeploy's scheduler: local, global, splitwise or dp",
    )
    cache_transfer_protocol: tuple[str, ...] = _setting(
        (), list_of(one_of("ipc", "tcp", "rdma")), "transports allowed for KV transfers: ipc, tcp, rdma"
    )
    min_prefill_tokens: int = _setting(
        64, integer(1), "use a prefill rank only for prompts with at least this many uncached tokens"
    )
    head: str | None = _setting(
        None, values.address, "HOST:PORT where the head node listens for the other nodes' launchers"
    )
    head_timeout: float = _setting(
        600.0,
        values.seconds_or_off,
        "seconds that a worker node keeps running without its head, or off, the default with --serve-api",
    )
    probe_port: int | None = _setting(None, port, "port where the launcher itself answers /live and /health")
    advertise_host: str | None = _setting(
        None, values.host, "address at which other nodes can reach this one"
    )
    cluster_secret_file: str | None = _setting(None, text, "file with the secret that all nodes share")
    # Not a flag, since other users could read it in the process list.
    cluster_secret: str | None = field(default=None, repr=False, metadata={"parse": values.secret})

    engine: str = _setting(
        AUTO_ENGINE,
        one_of(*KNOWN_ENGINES, AUTO_ENGINE),
        f"{BUILTIN_ENGINE} for the built-in engine, or an external one: {', '.join(EXTERNAL_ENGINES)}. "
        f"{AUTO_ENGINE} takes an installed vLLM or FastDeploy if GPUs are visible, and llama for GGUF",
    )
    engine_bin: str | None = _setting(None, text, "an external engine's program (default: found on PATH)")
    engine_command: tuple[str, ...] = _setting(
        (),
        values.words,
        "command line for --engine command; it may use {port}, {rank}, {devices}, {tp}, {model} and more",
        secret=True,
    )
    engine_args: tuple[str, ...] = _setting(
        (),
        values.words,
        "extra arguments for an external engine; arguments after -- are added to these",
        secret=True,
    )
    engine_ports: tuple[int, int] | None = _setting(
        None, values.port_range, "range of ports for external engines, as LOW-HIGH (default: 20000-31999)"
    )
    engine_env: dict[str, str] = field(
        default_factory=dict, repr=False, hash=False, metadata={"parse": values.variables}
    )
    attach: tuple[str, ...] = _setting(
        (), list_of(values.server_url), "URLs of running servers to use as ranks", secret=True
    )
    engine_api_key: str | None = field(default=None, repr=False, metadata={"parse": values.token})
    relay_only: bool = _setting(False, switch, "never continue an external engine's stream on another rank")
    quantization: str | None = _setting(
        None, text, "int8 for the built-in engine on a CPU, or a method that the external engine knows"
    )
    engine_options: dict[str, Any] = field(
        default_factory=dict, repr=False, hash=False, metadata={"parse": values.mapping}
    )
    kernels: str = _setting(
        "tuned",
        one_of("tuned", "plain"),
        "CPU kernels: tuned (compiled for this CPU) or plain (Paddle's own)",
    )
    max_model_len: int | None = _setting(
        None,
        values.model_length,
        "most tokens in a prompt and its answer together, such as 32k or auto "
        "(default: the model's limit; FastDeploy: 2048)",
    )
    max_num_seqs: int | None = _setting(
        None,
        integer(1),
        "most sequences that a rank runs at once (default: 64, or an external engine's own)",
    )
    max_num_batched_tokens: int | None = _setting(
        None, values.token_count(1), "most tokens in one engine step (default: 256 on a CPU, 2048 on a GPU)"
    )
    kv_cache_tokens: int | None = _setting(
        None, values.token_count(16), "size of each rank's KV cache, in tokens (default: from free memory)"
    )
    host_cache_tokens: int | None = _setting(
        None,
        values.token_count(0),
        "size of each rank's second KV cache in host memory, in tokens; 0 is off (default: from free memory)",
    )
    cache_dir: str | None = _setting(
        None, text, "folder for packed weights and compiled kernels (default: ~/.cache/fastdeploy_dp)"
    )

    host: str = _setting("127.0.0.1", values.host, "address that the API listens on")
    port: int = _setting(8000, integer(0, 65535), "port that the API listens on; 0 picks a free one")
    ports: tuple[int, ...] = _setting((), list_of(values.port), "run one API server per rank, on these ports")
    # Extra ports on which the API servers listen, for ServerPool. A request that arrives on the Nth port goes
    # to rank N, as long as that rank is ready.
    rank_ports: tuple[int, ...] = field(default=(), metadata={"parse": list_of(integer(0, 65535))})
    multi_api_server: bool = _setting(False, switch, "run one API server per rank, on --port plus the rank")
    api_server_count: int | None = _setting(
        None, integer(1, 64), "number of API servers that share --port (default: one per 4 ranks and 8 cores)"
    )
    api_key: str | None = _setting(
        None,
        values.one_or_more(values.token),
        "key that clients must send, or several; FD_DP_API_KEY is safer",
        secret=True,
    )
    no_auth: bool = _setting(
        False, switch, "serve without a key beyond loopback, or under a host name that is not loopback's"
    )
    cors_origins: tuple[str, ...] = _setting(
        (), list_of(text), "web origins that may call the API, or * for all"
    )
    routing: str = _setting(
        "cache-aware",
        one_of("cache-aware", "least-load", "round-robin"),
        "how a request's rank is chosen: cache-aware, least-load or round-robin",
    )
    max_concurrency: int = _setting(
        4096, integer(1), "most open sequences in the whole deployment; further requests get 429"
    )
    max_body_bytes: int = _setting(
        32 << 20, integer(1, MAX_BODY_BYTES), "largest request body, in bytes; a larger one gets 413"
    )
    # `module:function`. Each API server calls it with its app and its gateway, so that it can add routes.
    api_extension: str | None = field(default=None, metadata={"parse": text})

    min_ready_ranks: int | None = _setting(
        None, integer(1), "number of ranks that must be ready before serving begins (default: all)"
    )
    start_concurrency: int | None = _setting(None, integer(1), "most ranks that load at once (default: all)")
    crash_budget: int = _setting(5, integer(1), "failed starts in a row before a rank is marked failed")
    retry_interval: float = _setting(60.0, seconds, "seconds between attempts to start a failed rank")
    startup_timeout: float = _setting(1800.0, seconds, "seconds that a rank may take to get ready")
    stall_timeout: float = _setting(60.0, seconds, "seconds without progress before a process is replaced")
    drain_timeout: float = _setting(120.0, seconds, "seconds that open requests get to finish after SIGTERM")
    failover_timeout: float = _setting(600.0, seconds, "seconds that a request waits while no rank is ready")
    log_dir: str | None = _setting(None, text, "log folder (default: under ~/.local/state/fastdeploy_dp)")

    tool_call_hold: float | None = _setting(
        None,
        values.seconds_or_off,
        "most seconds that an external engine's tool call is held back, so that its stream can move to "
        "another rank; 0 never holds (default: until the call is whole)",
    )
    body_budget_bytes: int = _setting(
        512 << 20,
        integer(1),
        "most bytes that all request bodies hold together while they arrive; further large ones get 429",
    )
    add_seeds: bool = _setting(
        True, switch, "give a seed to an external engine's stream if only a replay could move it"
    )
    vllm_plugin: str = _setting(
        "auto",
        values.auto_or_switch,
        "on, off or auto: load our plugin into vLLM, so that streams with a schema or an image can move. "
        "auto goes on without it if it does not work",
    )
    reasoning_parser: str = _setting(
        "auto",
        values.text_auto_or_off,
        "how reasoning is split from content: auto, off, or an external engine's parser, such as qwen3",
    )
    generation_config: str = _setting(
        "auto",
        values.text_auto_or_off,
        "auto takes sampling defaults from the model's generation_config.json, and off does not",
    )
    translate_apis: bool = _setting(
        True,
        switch,
        "serve the Responses and Messages APIs through chat, so that their streams can move to another rank; "
        "--no-translate-apis relays them to an engine that has those routes",
    )
    response_store_bytes: int = _setting(
        1 << 30, integer(0), "size of the store behind previous_response_id, in bytes; 0 turns it off"
    )

    api_key_file: str | None = _setting(
        None, text, "file with one API key per line, each optionally after a name and a space"
    )
    ssl_certfile: str | None = _setting(None, text, "PEM file with the certificate chain; turns TLS on")
    ssl_keyfile: str | None = _setting(None, text, "PEM file with the private key (default: --ssl-certfile)")
    serve_api: bool = _setting(False, switch, "also serve the API on a node that joins a head")
    store_port: int | None = _setting(
        None, values.port, "port where other nodes look up this node's stored responses (default: a free one)"
    )
    log_format: str = _setting("text", one_of("text", "json"), "form of log lines: text or json")
    otlp_traces_endpoint: str | None = _setting(
        None, values.url_or_off, "URL of the OTLP receiver for OpenTelemetry spans (default: off)"
    )
    # Further names for the model. Users give them after the first name in `served_model_name`.
    model_aliases: tuple[str, ...] = field(default=(), metadata={"parse": list_of(text)})
    # Several models behind one endpoint. Each entry overrides MODEL_SETTINGS; see `model_configs`.
    models: tuple[dict[str, Any], ...] = field(
        default=(), repr=False, hash=False, metadata={"parse": _models}
    )
    expert_replicas: int = _setting(
        2, integer(1, MAX_RANKS), "built-in engine with --enable-expert-parallel: ranks that hold each expert"
    )
    pp: int = _setting(1, integer(1, MAX_RANKS), "pipeline stages; a copy of the model has tp * pp devices")
    share_experts: bool = _setting(
        False,
        switch,
        "have vLLM's ranks each hold a slice of every expert (default: only for `serve MODEL` with a "
        "mixture-of-experts model, as in `vllm serve`)",
    )
    download_dir: str | None = _setting(
        None,
        values.text_or_off,
        "folder to which an external engine's model is downloaded (default: the hub's cache)",
    )
    root_path: str | None = _setting(None, values.path_prefix, "path under which a proxy offers the API")
    cors_methods: tuple[str, ...] = _setting(
        ("GET", "HEAD", "POST", "DELETE"), list_of(text), "methods that pages of --cors-origins may use"
    )
    cors_headers: tuple[str, ...] = _setting(("*",), list_of(text), "headers that those pages may send")
    cors_credentials: bool = _setting(False, switch, "let those pages send cookies and logins")
    ssl_ca_certs: str | None = _setting(
        None, values.text_or_off, "PEM file with the authorities of clients' certificates"
    )
    ssl_cert_reqs: int = _setting(
        0, integer(0, 2), "clients' certificates: 0 ignored, 1 optional, 2 required"
    )
    ssl_ciphers: str | None = _setting(
        None, values.text_or_off, "ciphers allowed with TLS 1.2, in OpenSSL's list format"
    )
    expert_port: int | None = _setting(
        None,
        values.port,
        "built-in engine with --enable-expert-parallel: TCP port for the expert calls of other nodes; "
        "each rank adds its index (default: free ports)",
    )
    # Users give these keys after the first one in `api_key`.
    more_api_keys: tuple[str, ...] = field(default=(), repr=False, metadata={"parse": list_of(values.token)})
    # Whether `max_model_len` was given as auto. That leaves `max_model_len` itself None.
    fit_model_len: bool = field(default=False, metadata={"parse": switch})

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
        if self.is_external:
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


def default_of(name: str) -> object:
    return {} if SETTINGS[name].default is MISSING else SETTINGS[name].default


def parse_setting(name: str, value: object, origin: str | None = None) -> Any:
    """Raises ConfigError naming `origin`, the variable or line that gave the value, or the flag."""
    setting = SETTINGS[name]
    return values.checked(origin or flag(name), setting.metadata["parse"], value, quote=setting.repr)

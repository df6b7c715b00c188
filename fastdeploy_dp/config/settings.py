"""Every setting, declared once: flags, variables and YAML keys all come from this class."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from fastdeploy_dp.config import values
from fastdeploy_dp.config.values import integer, list_of, one_of, port, seconds, switch, text

MAX_RANKS = 1024
MAX_BODY_BYTES = 200 << 20  # a body must fit in one message to a rank
ALIASES = {"data_parallel_size": "dp", "tensor_parallel_size": "tp"}
# What a rolling restart may change: nothing that the layout or the listeners depend on.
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting(default: object, parse: Callable[[object], object], about: str, *, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse, "about": about})


@dataclass(frozen=True)
class RoleConfig:
    """The ranks of one role, when a launcher runs both prefill and decode."""

    dp: int = 1
    tp: int | None = None
    engine_args: tuple[str, ...] = field(default=(), repr=False)  # after the deployment's own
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


@dataclass(frozen=True)
class Config:
    """A deployment's settings. Values may be given as text, as on the command line.

    Raises ConfigError for a value of the wrong kind. Whether a layout is possible is the plan's question.
    """

    model: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", text, "hub name or folder")
    revision: str = _setting("main", text, "hub revision, resolved once per start")
    served_model_name: str | None = _setting(None, text, "name that clients use (default: the model)")

    dp: int | Literal["auto"] = _setting("auto", values.or_auto(integer(1, MAX_RANKS)), "ranks on all nodes")
    tp: int = _setting(1, integer(1, MAX_RANKS), "devices per rank; cores on a CPU")
    device: str = _setting("auto", one_of("auto", "cpu", "gpu"), "auto, cpu or gpu")
    device_ids: tuple[str, ...] = _setting((), list_of(text), "this node's devices (default: all visible)")
    share_devices: bool = _setting(False, switch, "let several ranks use one accelerator")
    group_size: int | None = _setting(None, integer(1), "ranks that restart as a unit (default: 1)")
    enable_expert_parallel: bool = _setting(False, switch, "make all ranks one group, unless --group-size")
    nnodes: int = _setting(1, integer(1, MAX_RANKS), "nodes in the plan")
    node_rank: int = _setting(0, integer(0), "this node's number")
    # For ServerPool, whose launchers hold unequal shares: the numbers of this one's ranks, if it has any.
    own_ranks: tuple[int, ...] | None = field(
        default=None, metadata={"parse": list_of(integer(0, MAX_RANKS - 1))}
    )

    splitwise_role: str = _setting("mixed", one_of("mixed", "prefill", "decode"), "mixed, prefill or decode")
    prefill: RoleConfig | None = _setting(None, _role, "prefill ranks, with --decode")  # noqa: RUF009
    decode: RoleConfig | None = _setting(None, _role, "decode ranks, with --prefill")  # noqa: RUF009
    rdma_comm_ports: tuple[int, ...] = _setting((), list_of(port), "KV transfer ports, one per device")
    pd_comm_port: tuple[int, ...] = _setting((), list_of(port), "first prefill/decode port, or one per rank")
    engine_worker_queue_port: tuple[int, ...] = _setting((), list_of(port), "queue ports, one per rank")
    cache_queue_port: tuple[int, ...] = _setting((), list_of(port), "cache queue ports, one per rank")
    scheduler_name: str = _setting(
        "local", one_of("local", "global", "splitwise", "dp"), "local, global, splitwise or dp"
    )
    cache_transfer_protocol: tuple[str, ...] = _setting(
        (), list_of(one_of("ipc", "tcp", "rdma")), "ways to move KV: ipc, tcp, rdma"
    )
    min_prefill_tokens: int = _setting(64, integer(1), "uncached tokens from which a prefill rank is used")
    head: str | None = _setting(None, values.address, "HOST:PORT at which launchers join one endpoint")
    head_timeout: float = _setting(
        600.0, values.seconds_or_off, "seconds that a launcher outlives its head, or off"
    )
    probe_port: int | None = _setting(None, port, "port for this launcher's own /live and /health")
    advertise_host: str | None = _setting(None, text, "this host's address for other launchers")
    cluster_secret_file: str | None = _setting(None, text, "file with the secret that launchers share")
    # Not a flag, since other users could read it in the process list.
    cluster_secret: str | None = field(default=None, repr=False, metadata={"parse": values.secret})

    engine: str = _setting(
        "paddle",
        one_of("paddle", "fastdeploy", "vllm", "llama", "command"),
        "paddle (built in), fastdeploy, vllm, llama or command",
    )
    engine_bin: str | None = _setting(None, text, "an external engine's program (default: found on PATH)")
    engine_command: tuple[str, ...] = _setting(
        (),
        values.words,
        "for --engine command, with {port}, {rank}, {devices}, {model}",
        secret=True,
    )
    engine_args: tuple[str, ...] = _setting(
        (), values.words, "more arguments for an external engine; also all after --", secret=True
    )
    engine_ports: tuple[int, int] | None = _setting(
        None, values.port_range, "LOW-HIGH: ports for external engines (default: 20000-31999)"
    )
    engine_env: dict[str, str] = field(
        default_factory=dict, repr=False, hash=False, metadata={"parse": values.variables}
    )
    attach: tuple[str, ...] = _setting(
        (), list_of(values.server_url), "URLs of running servers to use as ranks", secret=True
    )
    engine_api_key: str | None = field(default=None, repr=False, metadata={"parse": values.token})
    relay_only: bool = _setting(False, switch, "never continue an external engine's stream on another rank")
    quantization: str | None = _setting(None, text, "int8 weights on a CPU, or an external engine's method")
    engine_options: dict[str, Any] = field(
        default_factory=dict, repr=False, hash=False, metadata={"parse": values.mapping}
    )
    kernels: str = _setting("tuned", one_of("tuned", "plain"), "CPU kernels: tuned, or plain Paddle")
    max_model_len: int | None = _setting(None, integer(2), "prompt plus answer, in tokens (default: model's)")
    max_num_seqs: int | None = _setting(None, integer(1), "sequences that a rank runs at once (default: 64)")
    max_num_batched_tokens: int | None = _setting(
        None, integer(1), "tokens per engine step (default: 256 on a CPU, 2048 on a GPU)"
    )
    kv_cache_tokens: int | None = _setting(None, integer(16), "KV capacity per rank (default: from memory)")
    host_cache_tokens: int | None = _setting(
        None, integer(0), "host tier per rank; 0 is off (default: from memory)"
    )
    cache_dir: str | None = _setting(None, text, "repacked weights (default: ~/.cache/fastdeploy_dp)")

    host: str = _setting("127.0.0.1", text, "address that the API listens on")
    port: int = _setting(8000, integer(0, 65535), "port of the API; 0 takes a free one")
    ports: tuple[int, ...] = _setting((), list_of(values.port), "one API server per rank, on these ports")
    # More ports of the API servers, for ServerPool: a request at the Nth goes to rank N if that is ready.
    rank_ports: tuple[int, ...] = field(default=(), metadata={"parse": list_of(integer(0, 65535))})
    multi_api_server: bool = _setting(False, switch, "one API server per rank, on --port plus the rank")
    api_server_count: int | None = _setting(
        None, integer(1, 64), "API processes sharing --port (default: by ranks and cores)"
    )
    api_key: str | None = _setting(None, values.token, "bearer token; prefer FD_DP_API_KEY", secret=True)
    cors_origins: tuple[str, ...] = _setting((), list_of(text), "web origins that may call the API, or *")
    routing: str = _setting(
        "cache-aware",
        one_of("cache-aware", "least-load", "round-robin"),
        "cache-aware, least-load or round-robin",
    )
    max_concurrency: int = _setting(4096, integer(1), "open sequences in the deployment before 429")
    max_body_bytes: int = _setting(32 << 20, integer(1, MAX_BODY_BYTES), "size of a request body before 413")
    # `module:function`, called with each API server's app and gateway. It is how a platform adds routes.
    api_extension: str | None = field(default=None, metadata={"parse": text})

    min_ready_ranks: int | None = _setting(None, integer(1), "ranks needed to start serving (default: all)")
    start_concurrency: int | None = _setting(None, integer(1), "ranks loading at once (default: all)")
    crash_budget: int = _setting(5, integer(1), "failed starts in a row before a rank is marked failed")
    retry_interval: float = _setting(60.0, seconds, "seconds between tries of a failed rank")
    startup_timeout: float = _setting(1800.0, seconds, "seconds for a rank to get ready")
    stall_timeout: float = _setting(60.0, seconds, "seconds without progress before a process is replaced")
    drain_timeout: float = _setting(120.0, seconds, "seconds for open requests after SIGTERM")
    failover_timeout: float = _setting(600.0, seconds, "seconds that a request waits while no rank is ready")
    log_dir: str | None = _setting(None, text, "log folder (default: under ~/.local/state/fastdeploy_dp)")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            default = {} if setting.default is MISSING else setting.default
            parsed = default if value is None else parse_setting(setting.name, value)
            object.__setattr__(self, setting.name, parsed)

    @property
    def is_external(self) -> bool:
        """Whether ranks front another program's server."""
        return self.engine != "paddle" or bool(self.attach)


SETTINGS = {setting.name: setting for setting in fields(Config)}


def parse_setting(name: str, value: object, origin: str | None = None) -> Any:
    """Raises ConfigError naming `origin`, the place where the value was written."""
    setting = SETTINGS[name]
    return values.checked(origin or flag(name), setting.metadata["parse"], value, quote=setting.repr)

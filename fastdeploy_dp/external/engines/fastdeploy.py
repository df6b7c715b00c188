"""The adapter for PaddlePaddle's FastDeploy 2."""

import re
import socket
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import (
    EngineAdapter,
    EngineApi,
    Json,
    Launch,
    LaunchContext,
    PauseRoute,
    ReservePort,
    UnsupportedField,
)
from fastdeploy_dp.external.engines.fastdeploy_options import (
    OPTIONS,
    addresses_in,
    check_extra_ports,
    extra_ports,
)
from fastdeploy_dp.external.options import as_arguments, format_ports
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.control import Pairing
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.weights import LoadWeights

# A script that prints where FastDeploy is installed. Importing it would take many seconds and need a GPU.
_LOCATE_PACKAGE = """import importlib.util as u
s = u.find_spec("fastdeploy")
print([*(s.submodule_search_locations or ()), s.origin][0] if s else "")"""
# FastDeploy takes a node to have this many devices: 16 for Iluvatar's, and 8 for all others.
_DEVICES_PER_NODE = (8, 16)
# The types of the errors that are not the client's fault, and one such message that has the client's type.
_SERVER_ERRORS = (b'"timeout_error"', b'"server_error"', b'"internal_error"', b'"Model weight cleared"')

# Fields that its requests lack and that we cannot put in other terms, with the values that ask for nothing.
_IGNORED_FIELDS: dict[str, tuple[object, ...]] = {
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "logit_bias": ({},),
}


def _chat_fields_in_own_terms(body: Json) -> Json:
    fields: Json = {}
    if body.get("tool_choice") == "none" and body.get("tools"):
        fields["tools"] = None
    variables = body.get("chat_template_kwargs") or {}
    if (effort := body.get("reasoning_effort")) and isinstance(variables, dict):
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        fields["chat_template_kwargs"] = implied | variables
    for name in ("thinking_token_budget", "thinking_budget_tokens"):
        if body.get(name) not in (None, -1) and "reasoning_max_tokens" not in body:
            fields["reasoning_max_tokens"] = body[name]
    return fields


def _message_queue_name(queue_port: int) -> str:
    """FastDeploy keys a System V message queue by the port's low byte, so that must be unique too."""
    return f"queue-{queue_port % 256}"


def _options_file(cfg: Config) -> str:
    # Its own limit is 512, and one rank may have to take all of the deployment's requests.
    options: Json = {"max_concurrency": cfg.max_concurrency}
    if cfg.revision != "main":  # its own default is "master", as on the hubs that it downloads from
        options["revision"] = cfg.revision
    options |= {name: value for name, value in cfg.engine_options.items() if name not in OPTIONS.rules}
    return yaml.safe_dump(options)


def _variables(context: LaunchContext) -> dict[str, str]:
    logs = Path(context.environ.get("FD_LOG_DIR") or context.cfg.log_dir or "LOG_DIR")
    variables = {
        "FD_ENABLE_MULTI_API_SERVER": str(int(context.shares_experts)),
        "FD_LOG_DIR": str(logs / f"fastdeploy-{context.plan.rank}"),
        "PROMETHEUS_MULTIPROC_DIR": str(context.scratch / "metrics"),  # or each start leaves a folder in /tmp
        # After this many seconds in one step, it fails its requests. We judge that by --stall-timeout.
        **context.inherited_or(FD_WORKER_ALIVE_TIMEOUT="86400", DO_NOT_TRACK="1"),
    }
    if context.shares_experts and context.plan.device == "gpu":
        variables |= context.showing(context.group_devices)  # the first engine starts the workers of all
    return variables


def _ips_of_group(context: LaunchContext) -> str:
    """The user's `ips` may list the nodes of this rank's group, or those of all groups."""
    cfg, nodes = context.cfg, context.plan.group_size // len(context.group)
    given = OPTIONS.given("ips", cfg.engine_options, context.user_args)
    ips = addresses_in(given) if given else ()
    if len(ips) not in (nodes, cfg.nnodes):
        raise ConfigError(
            "a FastDeploy group that spans nodes needs `ips`; set it to the nodes' addresses, in order"
        )
    devices = len(context.group_devices)
    if devices not in _DEVICES_PER_NODE:
        raise ConfigError(
            f"FastDeploy fills each node with 8 devices before it uses another, but this layout "
            f"puts {devices} on each; use fewer nodes, or raise --tp or --dp"
        )
    first = 0 if len(ips) == nodes else cfg.node_rank - cfg.node_rank % nodes
    return ",".join(ips[first : first + nodes])


class FastDeployApi(EngineApi):
    title = "FastDeploy"
    owned_by = "FastDeploy"

    def adapt_request(self, body: Json, *, is_chat: bool) -> Json:
        changes: Json = {}
        if body.get("ignore_eos") and (limit := body.get("max_completion_tokens") or body.get("max_tokens")):
            changes["min_tokens"] = limit
        if is_chat:
            changes |= _chat_fields_in_own_terms(body)
        body = body | changes if changes else body
        for name, defaults in _IGNORED_FIELDS.items():
            if body.get(name) not in (None, *defaults):
                raise UnsupportedField(name, "FastDeploy would ignore this value; leave it out")
        return body

    paused_status = 304
    slow_status = 404  # once a step has taken 30 s, as it may while a kernel is compiled
    pause_routes = (
        PauseRoute("/v1/pause", "/v1/resume"),
        PauseRoute("/v1/sleep", "/v1/wakeup"),
        PauseRoute("/v1/pause", "/v1/wakeup"),  # waking also resumes
    )
    takes_any_name = True
    # Not `prompt_tokens_total`, which its HTTP process raises as soon as it accepts a request.
    progress_metrics = re.compile(
        r"^fastdeploy:(?:generation_tokens_total|gpu_cache_usage_perc).*$", re.MULTILINE
    )

    async def safe_tasks(self, cfg: Config, get_page: Callable[[str], Awaitable[str]]) -> list[str]:
        """It checks no request against its runner. A pooling model would hang on a completion."""
        given = OPTIONS.given("runner", cfg.engine_options, cfg.engine_args)
        runners = re.findall(r'"runner_type": ?"(\w+)"', await get_page("/config-info")) or [given]
        return ["embed"] if "pooling" in runners else ["generate"] if "generate" in runners else []

    def client_error_status(self, status: int, body: bytes) -> int | None:
        """FastDeploy answers a bad request with 500 or 200. Only the error's type shows whose fault it is."""
        if status in (200, 500) and b'"error"' in body and not any(kind in body for kind in _SERVER_ERRORS):
            return 400
        return super().client_error_status(status, body)

    # Beside the ids, it repeats their text in `prompt_tokens` and `completion_tokens`.
    token_id_pattern = re.compile(rb's":(?:(?<=_token_ids":) ?\[[\d, ]*\]|(?<=_tokens":) ?"(?:[^"\\]|\\.)*")')
    may_skip_token_ids = True
    parses_completions = True

    def resume_order(self, request: StreamRequest) -> tuple[StrategyName, ...]:
        if request.has_sampler_state or request.choices > 1:
            return ("replay",)
        return ("completion" if request.is_chat else "token_ids"), "replay"

    def prompt_fields(self, ids: list[int], *, is_chat: bool) -> Json:
        return {"prompt": "", "prompt_token_ids": ids}

    def weights_calls(self, order: LoadWeights) -> list[tuple[str, Json]]:
        """Its pause always empties the cache."""
        update: tuple[str, Json] = "/v1/update_weights", {"version": order.weights.name}
        return [("/v1/pause", {}), update, ("/v1/resume", {})] if order.folder else []

    def pairing(self, cfg: Config) -> Pairing | None:
        """With any scheduler but `local`, FastDeploy pairs its prefill and decode servers itself."""
        return "together" if cfg.scheduler_name == "local" else None

    def registration(self, context: LaunchContext) -> Json:
        """What it would post to a router. It does that only if it listens on its host name's address."""
        plan = context.plan
        try:
            host_ip = socket.gethostbyname(socket.gethostname())
        except OSError:
            raise ConfigError("FastDeploy needs this host's name to resolve; add it to /etc/hosts") from None
        return {
            "host_ip": host_ip,
            "connector_port": plan.pd_comm_port,
            "rdma_ports": plan.rdma_comm_ports,
            "device_ids": plan.devices,
            "transfer_protocol": context.cfg.cache_transfer_protocol or ("ipc", "rdma"),
            "tp_size": context.tp,
        }

    def pair_fields(self, request_id: str, prefill: Json, decode: Json) -> Json:
        same_host_and_tp = all(prefill[name] == decode[name] for name in ("host_ip", "tp_size"))
        by_ipc = same_host_and_tp and all("ipc" in side["transfer_protocol"] for side in (prefill, decode))
        info = {
            "prefill_ip": prefill["host_ip"],
            "decode_ip": decode["host_ip"],
            "prefill_connector_port": str(prefill["connector_port"]),
            "decode_connector_port": str(decode["connector_port"]),
            "decode_device_ids": [str(device) for device in decode["device_ids"]],
            "decode_rdma_ports": [str(port) for port in decode["rdma_ports"] or ()],
            "transfer_protocol": "ipc" if by_ipc else "rdma",
            "decode_tp_size": decode["tp_size"],
        }
        return {"request_id": request_id, "disaggregate_info": info}


class FastDeployAdapter(EngineAdapter):
    api = FastDeployApi()
    program = "python3"
    install_hint = (
        "install PaddlePaddle's fastdeploy-gpu in an environment of its own, "
        "and give that environment's Python as --engine-bin"
    )
    is_container_default = True
    binds_queue_port = True
    key_variables = ("FD_API_KEY",)
    options = OPTIONS

    def find_program(self, cfg: Config) -> str:
        python = super().find_program(cfg)
        if not ((package := self._package_of(python)) / "entrypoints/openai/api_server.py").exists():
            raise ConfigError(
                f"{package} is not FastDeploy 2: the package `fastdeploy` on PyPI is an unrelated "
                f"project of the same name. Uninstall it, {self.install_hint}"
            )
        return python

    def _package_of(self, python: str) -> Path:
        try:
            found = subprocess.run([python, "-c", _LOCATE_PACKAGE], capture_output=True, timeout=30, cwd="/")
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConfigError(f"cannot run {python} ({type(error).__name__}); {self.install_hint}") from None
        if found.returncode or not (package := found.stdout.decode(errors="replace").strip()):
            raise ConfigError(f"{python} is not a Python that has FastDeploy; {self.install_hint}")
        return Path(package)

    def with_extra_ports(self, plan: RankPlan, reserve: ReservePort) -> RankPlan:
        if plan.role != "mixed":
            rdma = plan.rdma_comm_ports or tuple(reserve() for _ in plan.devices)
            plan = replace(plan, pd_comm_port=plan.pd_comm_port or reserve(), rdma_comm_ports=rdma)
        return replace(
            plan,
            engine_worker_queue_port=plan.engine_worker_queue_port or reserve(_message_queue_name),
            cache_queue_port=plan.cache_queue_port or reserve(),
        )

    fetches_weights = True

    def loads_weights_in_place(self, cfg: Config, plan: Plan) -> bool:
        """We cannot turn that on for it, since its --load_strategy must suit the trainer."""
        return bool(OPTIONS.given("dynamic_load_weight", cfg.engine_options, cfg.engine_args))

    def launch(self, context: LaunchContext) -> Launch:
        self._check_supported(context)
        cfg, plan = context.cfg, context.plan
        # Each port list must cover exactly the ranks that FastDeploy knows of. If its length is different,
        # FastDeploy silently picks other ports.
        ranks = context.group if context.shares_experts else (plan,)
        options: dict[str, object] = {
            "model": cfg.model,
            "host": "127.0.0.1",
            "port": format_ports(plan.engine_port),
            "served_model_name": context.model_name,
            "tensor_parallel_size": context.tp,
            "ips": _ips_of_group(context) if context.spans_nodes else None,
            "data_parallel_size": plan.group_size if context.shares_experts else 1,
            "local_data_parallel_id": ranks.index(plan),
            "enable_expert_parallel": cfg.enable_expert_parallel or None,
            "engine_worker_queue_port": format_ports(*(rank.engine_worker_queue_port for rank in ranks)),
            "cache_queue_port": format_ports(*(rank.cache_queue_port for rank in ranks)),
            "max_model_len": cfg.max_model_len,
            "max_num_seqs": cfg.max_num_seqs,
            "max_num_batched_tokens": cfg.max_num_batched_tokens,
            "quantization": cfg.quantization,
            "scheduler_name": None if cfg.scheduler_name == "local" else cfg.scheduler_name,
            "config": context.scratch / "options.yaml",
        }
        if plan.role != "mixed":
            rdma = (port for rank in ranks for port in rank.rdma_comm_ports or [None] * len(rank.devices))
            options |= {
                "splitwise_role": plan.role,
                "pd_comm_port": format_ports(*(rank.pd_comm_port for rank in ranks)),
                "rdma_comm_ports": format_ports(*rdma),
                "cache_transfer_protocol": ",".join(cfg.cache_transfer_protocol) or None,
                # It demands a router, but serves without registering there. See `registration`.
                "router": f"127.0.0.1:{options['port']}" if self.api.pairing(cfg) else None,
            }
        # It opens these to the network, and reveals its key there, so the operator must consent.
        open_ports = extra_ports(cfg, plan.replica) if cfg.no_auth else {}
        return Launch(
            ["-m", "fastdeploy.entrypoints.openai.api_server", *as_arguments(options | open_ports)],
            user_options={},  # they go in the file, where a key that this version lacks is not an error
            variables=_variables(context),
            files={
                context.scratch / "options.yaml": _options_file(cfg),
                context.scratch / "metrics/.keep": "",
            },
            monitoring_port=open_ports.get("metrics_port"),
        )

    def _check_supported(self, context: LaunchContext) -> None:
        cfg, plan = context.cfg, context.plan
        if plan.device == "cpu" and cfg.device != "cpu":
            raise ConfigError(
                "FastDeploy needs accelerators, and none is visible; list them in CUDA_VISIBLE_DEVICES, "
                "or in XPU_VISIBLE_DEVICES, HPU_VISIBLE_DEVICES or MACA_VISIBLE_DEVICES"
            )
        if not all(map(str.isdigit, plan.devices)):
            raise ConfigError("FastDeploy takes devices by number; use no UUIDs in CUDA_VISIBLE_DEVICES")
        if "tcp" in cfg.cache_transfer_protocol:
            raise ConfigError("FastDeploy moves KV by ipc or rdma; drop tcp from --cache-transfer-protocol")
        if cfg.prefill and cfg.decode and (cfg.decode.tp or cfg.tp) not in (1, cfg.prefill.tp or cfg.tp):
            raise ConfigError(
                "FastDeploy needs the decode ranks' tp to be 1 or equal to the prefill ranks'; change it"
            )
        if cfg.share_experts:
            raise ConfigError("--share-experts is for vLLM; FastDeploy has --enable-expert-parallel")
        if cfg.fit_model_len and not cfg.max_model_len:
            raise ConfigError("FastDeploy cannot choose a --max-model-len; give a number of tokens")
        check_extra_ports(cfg, plan.replica)
        named = set(cfg.engine_worker_queue_port) if cfg.nnodes == 1 else set()
        if len(set(map(_message_queue_name, named))) < len(named):
            raise ConfigError(
                "FastDeploy keys a message queue by the low byte of --engine-worker-queue-port; "
                "choose ports that are not a multiple of 256 apart"
            )

    def differences(self, cfg: Config, plan: Plan) -> Iterator[str]:
        if cfg.max_concurrency != Config.max_concurrency and len(plan.ranks) > 1:
            yield f"--max-concurrency {cfg.max_concurrency} limits all ranks together, not each server"

    def start_warnings(self, context: LaunchContext) -> Iterator[str]:
        variables = self._package_of(self.program_name(context.cfg)) / "envs.py"
        if b"DISCONNECT_STOP_INFERENCE" not in variables.read_bytes():
            yield (
                "this FastDeploy goes on generating after a request is cancelled or moved, so a rank may be "
                "busier than it seems; upgrade FastDeploy"
            )
        ports = extra_ports(context.cfg, context.plan.replica)
        named = " and ".join(f"{name} {port}" for name, port in ports.items())
        if ports and context.cfg.no_auth:
            yield f"FastDeploy opens {named} on all interfaces and without a key; keep that behind a firewall"
        elif ports:
            yield (
                f"{named} is left out, because FastDeploy would open it on all interfaces and without a key; "
                "read the engines' metrics at our /metrics/engines"
            )


ADAPTER = FastDeployAdapter()

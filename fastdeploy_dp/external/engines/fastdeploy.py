"""The adapter for PaddlePaddle's FastDeploy 2."""

import re
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import yaml

from fastdeploy_dp.config.devices import device_variable
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import USE_OUR_ADDRESS, USE_OUR_KEY, EngineAdapter, Json, PauseRoute
from fastdeploy_dp.external.launch.arguments import as_arguments, flags_in, format_ports
from fastdeploy_dp.external.launch.context import LaunchContext
from fastdeploy_dp.external.launch.ports import PortAllocator
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.control import Pairing
from fastdeploy_dp.ipc.proxy import StrategyName

# A script that prints where FastDeploy is installed. Importing it would take many seconds and need a GPU.
_LOCATE_PACKAGE = """import importlib.util as u
s = u.find_spec("fastdeploy")
print([*(s.submodule_search_locations or ()), s.origin][0] if s else "")"""
# If the user sets one of these, each rank gets that port plus its local rank.
_PER_RANK_PORTS = ("metrics_port", "controller_port")
_LISTED_PORTS = ("ports", "engine_worker_queue_port", "cache_queue_port", "pd_comm_port", "rdma_comm_ports")
# The types of the errors that are not the client's fault, and one such message that has the client's type.
_SERVER_ERRORS = (b'"timeout_error"', b'"server_error"', b'"internal_error"', b'"Model weight cleared"')


def _message_queue_name(queue_port: int) -> str:
    """FastDeploy keys a System V message queue by the port's low byte, so that must be unique too."""
    return f"queue-{queue_port % 256}"


def _first_ports(cfg: Config) -> dict[str, int]:
    """The first rank's extra ports, by option. A metrics port that equals `port` asks for no extra one."""
    given = {name: int(cfg.engine_options.get(name, 0)) for name in _PER_RANK_PORTS}
    return {
        name: port for name, port in given.items() if port > 0 and (name, port) != ("metrics_port", cfg.port)
    }


def _own_ports(context: LaunchContext) -> dict[str, int]:
    return {name: first + context.plan.replica for name, first in _first_ports(context.cfg).items()}


def _check_own_ports(context: LaunchContext) -> None:
    """A clash of two ranks' ports is found when the later rank is checked."""
    cfg, count = context.cfg, context.plan.replica + 1
    if not all(re.fullmatch(r"-?\d+", str(cfg.engine_options.get(name, 0))) for name in _PER_RANK_PORTS):
        raise ConfigError(f"{' and '.join(_PER_RANK_PORTS)} take one number each: the first rank's port")
    used: dict[str, Collection[int]] = {
        "port": range(cfg.port, cfg.port + (count if cfg.multi_api_server else 1)),
        **{name: getattr(cfg, name) for name in _LISTED_PORTS},
    }
    if len(cfg.pd_comm_port) == 1:
        used["pd_comm_port"] = range(cfg.pd_comm_port[0], cfg.pd_comm_port[0] + count)
    for name, first in _first_ports(cfg).items():
        own = range(first, first + count)
        for other, ports in used.items():
            if clash := set(own).intersection(ports):
                raise ConfigError(
                    f"{name} adds 1 per rank and so reaches port {min(clash)}, which {other} uses too; "
                    f"move it further away, or remove {name}"
                )
        used[name] = own


class FastDeployAdapter(EngineAdapter):
    title = "FastDeploy"
    program = "python3"
    install_hint = (
        "install PaddlePaddle's fastdeploy-gpu in an environment of its own, "
        "and give that environment's Python as --engine-bin"
    )
    is_container_default = True
    binds_queue_port = True
    key_variables = ("FD_API_KEY",)
    reserved_flags: ClassVar = {
        "--host": USE_OUR_ADDRESS,
        "--port": USE_OUR_ADDRESS,
        "--api-key": USE_OUR_KEY,
        "--router": "leave the routing to this launcher",
        "--metrics-port --controller-port": "put it in the YAML file; each rank then adds its number to it",
        "--data-parallel-size -dp --local-data-parallel-id": "use our --dp and --enable-expert-parallel",
        **{
            f"--{name}": f"use our --{name}"
            for name in """model config served-model-name tensor-parallel-size splitwise-role pd-comm-port
            engine-worker-queue-port cache-queue-port rdma-comm-ports""".split()  # noqa: SIM905
        },
    }

    def find_program(self, cfg: Config) -> str:
        python = super().find_program(cfg)
        try:
            found = subprocess.run([python, "-c", _LOCATE_PACKAGE], capture_output=True, timeout=30, cwd="/")
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConfigError(f"cannot run {python} ({type(error).__name__}); {self.install_hint}") from None
        if found.returncode or not (package := found.stdout.decode(errors="replace").strip()):
            raise ConfigError(f"{python} is not a Python that has FastDeploy; {self.install_hint}")
        if not Path(package, "entrypoints/openai/api_server.py").exists():
            raise ConfigError(
                f"{package} is not FastDeploy 2: the package `fastdeploy` on PyPI is an unrelated "
                f"project of the same name. Uninstall it, {self.install_hint}"
            )
        return python

    def with_extra_ports(self, plan: RankPlan, ports: PortAllocator) -> RankPlan:
        if plan.role != "mixed" and not plan.rdma_comm_ports:
            plan = replace(plan, rdma_comm_ports=tuple(ports.reserve() for _ in plan.devices))
        return replace(
            plan,
            engine_worker_queue_port=plan.engine_worker_queue_port or ports.reserve(_message_queue_name),
            cache_queue_port=plan.cache_queue_port or ports.reserve(),
        )

    def arguments(self, context: LaunchContext) -> list[str]:
        self._check_supported(context)
        cfg, plan = context.cfg, context.plan
        # Each port list must cover exactly the ranks that FastDeploy knows of. If its length is different,
        # FastDeploy silently picks other ports.
        ranks = context.group if context.shares_experts else (plan,)
        registers = plan.role != "mixed" and self.pairing(cfg)
        options: dict[str, object] = {
            "model": cfg.model,
            # FastDeploy registers only after it has reached itself through its host name's address.
            "host": "0.0.0.0" if registers else "127.0.0.1",
            "port": format_ports(plan.engine_port),
            "served_model_name": context.model_name,
            "tensor_parallel_size": len(plan.devices),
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
            "config": next(iter(self.files(context))),
        }
        if plan.role != "mixed":
            rdma = (port for rank in ranks for port in rank.rdma_comm_ports or [None] * len(rank.devices))
            options |= {
                "splitwise_role": plan.role,
                "pd_comm_port": format_ports(*(rank.pd_comm_port for rank in ranks)),
                "rdma_comm_ports": format_ports(*rdma),
                "cache_transfer_protocol": ",".join(cfg.cache_transfer_protocol) or None,
                "router": f"127.0.0.1:{format_ports(context.registrar_port)}" if registers else None,
            }
        options |= _own_ports(context)
        return ["-m", "fastdeploy.entrypoints.openai.api_server", *as_arguments(options)]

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
        if (
            context.spans_nodes
            and "ips" not in cfg.engine_options
            and "--ips" not in flags_in(context.user_args)
        ):
            raise ConfigError(
                "a FastDeploy group that spans nodes needs `ips`; set it to the nodes' addresses, in order"
            )
        _check_own_ports(context)
        named = set(cfg.engine_worker_queue_port) if cfg.nnodes == 1 else set()
        if len(set(map(_message_queue_name, named))) < len(named):
            raise ConfigError(
                "FastDeploy keys a message queue by the low byte of --engine-worker-queue-port; "
                "choose ports that are not a multiple of 256 apart"
            )

    def user_options(self, context: LaunchContext) -> Mapping[str, object]:
        """They go in a file instead. There, a key that this version of FastDeploy lacks is not an error."""
        return {}

    def files(self, context: LaunchContext) -> dict[Path, str]:
        ours = (
            "router",
            "local_data_parallel_id",
            *_PER_RANK_PORTS,
            *(() if context.spans_nodes else ("ips",)),
        )
        cfg = context.cfg
        # Its own limit is 512, and one rank may have to take all of the deployment's requests.
        options: Json = {"max_concurrency": cfg.max_concurrency}
        if cfg.revision != "main":  # its own default is "master", as on the hubs that it downloads from
            options["revision"] = cfg.revision
        options |= {name: value for name, value in cfg.engine_options.items() if name not in ours}
        return {context.scratch / "options.yaml": yaml.safe_dump(options)}

    def variables(self, context: LaunchContext) -> dict[str, str]:
        logs = Path(context.environ.get("FD_LOG_DIR") or context.cfg.log_dir or "LOG_DIR")
        variables = {
            "FD_ENABLE_MULTI_API_SERVER": str(int(context.shares_experts)),
            "FD_LOG_DIR": str(logs / f"fastdeploy-{context.plan.rank}"),
        }
        if context.shares_experts and context.plan.device == "gpu":
            # The group's first engine starts the workers of all, so it must see all their devices.
            devices = ",".join(device for rank in context.group for device in rank.devices)
            variables |= dict.fromkeys(["CUDA_VISIBLE_DEVICES", device_variable(context.environ)], devices)
        return variables

    def monitoring_port(self, context: LaunchContext) -> int | None:
        return _own_ports(context).get("metrics_port")

    def start_warning(self, context: LaunchContext) -> str | None:
        if not (ports := _own_ports(context)):
            return None
        return (
            f"FastDeploy opens {' and '.join(f'{name} {port}' for name, port in ports.items())} on all "
            "interfaces and without a key; keep that behind a firewall, or remove it from the file"
        )

    owned_by = "FastDeploy"
    paused_status = 304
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
    ambiguous_metrics = None

    settings_path = "/config-info"
    assumed_tasks = ("generate",)

    def safe_tasks(self, cfg: Config, settings_page: str) -> tuple[str, ...]:
        """It checks no request against its runner. A pooling model would hang on a completion."""
        given = flags_in([*as_arguments(cfg.engine_options), *cfg.engine_args])
        runners = re.findall(r'"runner_type": ?"(\w+)"', settings_page) or [given.get("--runner")]
        return ("embed",) if "pooling" in runners else ("generate",) if "generate" in runners else ()

    def client_error_status(self, status: int, body: bytes) -> int | None:
        """FastDeploy answers a bad request with 500 or 200. Only the error's type shows whose fault it is."""
        if status in (200, 500) and b'"error"' in body and not any(kind in body for kind in _SERVER_ERRORS):
            return 400
        return super().client_error_status(status, body)

    # Beside the ids, it repeats their text in `prompt_tokens` and `completion_tokens`.
    token_id_pattern = re.compile(rb's":(?:(?<=_token_ids":) ?\[[\d, ]*\]|(?<=_tokens":) ?"(?:[^"\\]|\\.)*")')
    may_skip_token_ids = True

    def resume_order(self, request: StreamRequest) -> tuple[StrategyName, ...]:
        if request.has_sampler_state or request.choices > 1:
            return ("replay",)
        return ("completion" if request.is_chat else "token_ids"), "replay"

    def prompt_fields(self, ids: list[int], *, is_chat: bool) -> Json:
        return {"prompt": "", "prompt_token_ids": ids}

    transfer_fields = ("disaggregate_info",)
    extension_field = "metadata"

    def pairing(self, cfg: Config) -> Pairing | None:
        """With any scheduler but `local`, FastDeploy pairs its prefill and decode servers itself."""
        return "together" if cfg.scheduler_name == "local" else None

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


ADAPTER = FastDeployAdapter()

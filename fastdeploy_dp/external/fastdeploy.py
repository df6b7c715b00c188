"""PaddlePaddle's FastDeploy 2."""

import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import yaml

from fastdeploy_dp.config.devices import device_variable
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.arguments import as_arguments, flags_in
from fastdeploy_dp.external.dialect import KEY, LISTENER, Dialect, Json, Marks
from fastdeploy_dp.external.slot import Slot, shown
from fastdeploy_dp.ipc.control import Pairing

# Looks without importing, which takes many seconds and wants a GPU.
_LOCATE = """import importlib.util as u
s = u.find_spec("fastdeploy")
print([*(s.submodule_search_locations or ()), s.origin][0] if s else "")"""
_OWN_PORTS = ("metrics_port", "controller_port")  # if named, they count up by rank
_SERVER_FAULTS = (b'"timeout_error"', b'"server_error"', b'"internal_error"')


class FastDeploy(Dialect):
    title = "FastDeploy"
    program = "python3"
    install_hint = (
        "install PaddlePaddle's fastdeploy-gpu in an environment of its own, "
        "and name that environment's Python in --engine-bin"
    )
    key_variables = ("FD_API_KEY",)
    planned: ClassVar = {
        "--host": LISTENER,
        "--port": LISTENER,
        "--api-key": KEY,
        "--router": "leave the routing to this launcher",
        "--metrics-port --controller-port": "put it in the YAML file, where it counts up by rank",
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
            found = subprocess.run([python, "-c", _LOCATE], capture_output=True, timeout=30, cwd="/")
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

    def arguments(self, slot: Slot) -> list[str]:
        self._check(slot)
        cfg, plan = slot.cfg, slot.plan
        # A list of another length than FastDeploy expects is silently replaced by free ports.
        ranks = slot.group if slot.is_coupled else (plan,)
        registers = plan.role != "mixed" and self.pairing(cfg)
        options: dict[str, object] = {
            "model": cfg.model,
            # It registers only once it can reach itself at the address of its host name.
            "host": "0.0.0.0" if registers else "127.0.0.1",
            "port": shown(plan.engine_port),
            "served_model_name": slot.name,
            "tensor_parallel_size": len(plan.devices),
            "data_parallel_size": plan.group_size if slot.is_coupled else 1,
            "local_data_parallel_id": ranks.index(plan),
            "enable_expert_parallel": cfg.enable_expert_parallel or None,
            "engine_worker_queue_port": shown(*(rank.engine_worker_queue_port for rank in ranks)),
            "cache_queue_port": shown(*(rank.cache_queue_port for rank in ranks)),
            "max_model_len": cfg.max_model_len,
            "max_num_seqs": cfg.max_num_seqs,
            "max_num_batched_tokens": cfg.max_num_batched_tokens,
            "quantization": cfg.quantization,
            "scheduler_name": None if cfg.scheduler_name == "local" else cfg.scheduler_name,
            "config": next(iter(self.files(slot)), None),
        }
        if plan.role != "mixed":
            rdma = (port for rank in ranks for port in rank.rdma_comm_ports or [None] * len(rank.devices))
            options |= {
                "splitwise_role": plan.role,
                "pd_comm_port": shown(*(rank.pd_comm_port for rank in ranks)),
                "rdma_comm_ports": shown(*rdma),
                "cache_transfer_protocol": ",".join(cfg.cache_transfer_protocol) or None,
                "router": f"127.0.0.1:{shown(slot.router_port)}" if registers else None,
            }
        for name in filter(cfg.engine_options.get, _OWN_PORTS):
            first = int(cfg.engine_options[name])
            options[name] = first + plan.local_rank if first > 0 else first
        return ["-m", "fastdeploy.entrypoints.openai.api_server", *as_arguments(options)]

    def _check(self, slot: Slot) -> None:
        cfg, plan = slot.cfg, slot.plan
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
                "FastDeploy needs the decode ranks' tp to be 1 or the prefill ranks'; change it"
            )
        if slot.spans_nodes and "ips" not in cfg.engine_options and "--ips" not in flags_in(slot.user_args):
            raise ConfigError("a FastDeploy group that spans nodes needs `ips`: their addresses, in order")
        if not all(str(cfg.engine_options.get(name, 0)).lstrip("-").isdigit() for name in _OWN_PORTS):
            raise ConfigError(f"{' and '.join(_OWN_PORTS)} take one number each: the first rank's port")
        named = set(cfg.engine_worker_queue_port) if cfg.nnodes == 1 else set()
        if len({port % 256 for port in named}) < len(named):
            raise ConfigError(
                "FastDeploy keys a message queue by the low byte of --engine-worker-queue-port; "
                "choose ports that are not a multiple of 256 apart"
            )

    def options(self, slot: Slot) -> Mapping[str, object]:
        return {}  # they go in a file: there, unlike among flags, a key of another version does no harm

    def files(self, slot: Slot) -> dict[Path, str]:
        ours = ("router", "local_data_parallel_id", *_OWN_PORTS, *(() if slot.spans_nodes else ("ips",)))
        options = {name: value for name, value in slot.cfg.engine_options.items() if name not in ours}
        return {slot.scratch / "options.yaml": yaml.safe_dump(options)} if options else {}

    def variables(self, slot: Slot) -> dict[str, str]:
        logs = Path(slot.environ.get("FD_LOG_DIR") or slot.cfg.log_dir or "LOG_DIR")
        variables = {
            "FD_ENABLE_MULTI_API_SERVER": str(int(slot.is_coupled)),
            "FD_LOG_DIR": str(logs / f"fastdeploy-{slot.plan.rank}"),
        }
        if slot.is_coupled and slot.plan.device == "gpu":  # the first rank starts all the group's workers
            devices = ",".join(device for rank in slot.group for device in rank.devices)
            variables |= dict.fromkeys(["CUDA_VISIBLE_DEVICES", device_variable(slot.environ)], devices)
        return variables

    owner = "FastDeploy"
    progress_metrics = re.compile(r"^fastdeploy:(?:generation|prompt)_tokens_total.*$", re.MULTILINE)

    def client_status(self, status: int, body: bytes) -> int | None:
        """It answers 500 to a request that it cannot accept, and names its own faults in the body."""
        if status == 500 and b'"error"' in body and not any(kind in body for kind in _SERVER_FAULTS):
            return 400
        return super().client_status(status, body)

    id_fields: ClassVar = {"return_token_ids": True}

    def take_marks(self, chunk: Json, choice: Json) -> Marks:
        holder = choice.get("delta", choice)
        marks = Marks(holder.get("completion_token_ids") or [], holder.get("prompt_token_ids"))
        for name in ("completion_token_ids", "prompt_token_ids", "completion_tokens", "prompt_tokens"):
            if name in holder:
                holder[name] = None
        return marks

    def put_ids(self, choice: Json, ids: list[int]) -> None:
        choice.get("delta", choice)["completion_token_ids"] = ids

    def prompt_fields(self, ids: list[int]) -> Json:
        return {"prompt": "", "prompt_token_ids": ids}

    def pairing(self, cfg: Config) -> Pairing | None:
        """Its other schedulers pair ranks by themselves."""
        return "together" if cfg.scheduler_name == "local" else None

    def pair_fields(self, request_id: str, prefill: Json, decode: Json) -> Json:
        alike = all(prefill[name] == decode[name] for name in ("host_ip", "tp_size"))
        by_ipc = alike and all("ipc" in side["transfer_protocol"] for side in (prefill, decode))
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

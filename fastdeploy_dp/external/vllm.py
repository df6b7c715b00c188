"""vLLM."""

import re
from collections.abc import Mapping
from typing import ClassVar

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.arguments import as_arguments
from fastdeploy_dp.external.dialect import KEY, LISTENER, Ask, Dialect, Json, Marks
from fastdeploy_dp.external.slot import Slot, shown
from fastdeploy_dp.ipc.control import Pairing

CPU_CACHE_GIB = "4"  # left alone, each replica would take most of the machine's memory


class Vllm(Dialect):
    title = "vLLM"
    program = "vllm"
    install_hint = "install vLLM (`pip install vllm`) in any environment, and name its `vllm` in --engine-bin"
    key_variables = ("VLLM_API_KEY",)
    planned: ClassVar = {
        "--host": LISTENER,
        "--port": LISTENER,
        "--uds": LISTENER,
        "--api-key": KEY,
        "--model": "use our --model",
        "--served-model-name": "use our --served-model-name",
        "--tensor-parallel-size -tp": "use our --tp",
        "--data-parallel-size -dp --data-parallel-size-local -dpl": "use our --dp",
        "--data-parallel-rank -dpn --data-parallel-start-rank -dpr": "use our --enable-expert-parallel",
        "--data-parallel-hybrid-lb -dph --data-parallel-multi-port-external-lb -dpm": "use our --dp",
    }
    # VLLM_PORT is where its scan for internal ports begins, so replicas that share it race.
    unwanted_variables = re.compile("PROMETHEUS_MULTIPROC_DIR|VLLM_PORT")

    def arguments(self, slot: Slot) -> list[str]:
        cfg, plan = slot.cfg, slot.plan
        options: dict[str, object] = {
            "host": "127.0.0.1",
            "port": shown(plan.engine_port),
            "served_model_name": slot.name,
            "tensor_parallel_size": 1 if plan.device == "cpu" else len(plan.devices),
            "enable_prompt_tokens_details": True,
            "max_model_len": cfg.max_model_len,
            "max_num_seqs": cfg.max_num_seqs,
            "max_num_batched_tokens": cfg.max_num_batched_tokens,
            "quantization": cfg.quantization,
            "enable_expert_parallel": cfg.enable_expert_parallel or None,
        }
        if slot.is_coupled:
            options |= {"data_parallel_size": plan.group_size, "data_parallel_rank": plan.group_rank}
            options |= _meeting_point(slot)
        if plan.role != "mixed":
            options["kv_transfer_config"] = {
                "kv_connector": "NixlConnector",
                "kv_role": "kv_producer" if plan.role == "prefill" else "kv_consumer",
                "kv_load_failure_policy": "recompute",
            }
        return ["serve", cfg.model, *as_arguments(options)]

    def options(self, slot: Slot) -> Mapping[str, object]:
        return {name: value for name, value in slot.cfg.engine_options.items() if name != "hf_token"}

    def variables(self, slot: Slot) -> dict[str, str]:
        cfg, plan = slot.cfg, slot.plan
        host = cfg.advertise_host or "127.0.0.1"
        defaults = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": host if slot.spans_nodes else "127.0.0.1",
        }
        fixed = {"VLLM_RPC_BASE_PATH": str(slot.scratch)}
        if plan.device == "cpu":
            defaults["VLLM_CPU_KVCACHE_SPACE"] = CPU_CACHE_GIB
            fixed["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(plan.devices)
        if plan.role != "mixed":
            defaults["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host
            offset = plan.group_rank if slot.is_coupled else 0  # which vLLM adds again
            fixed["VLLM_NIXL_SIDE_CHANNEL_PORT"] = shown(plan.pd_comm_port and plan.pd_comm_port - offset)
        if token := cfg.engine_options.get("hf_token"):
            fixed["HF_TOKEN"] = str(token)
        return {name: value for name, value in defaults.items() if name not in slot.environ} | fixed

    owner = "vllm"
    # The token counts stand still during a long prefill, but the cache fills.
    progress_metrics = re.compile(
        r"^vllm:(?:(?:generation|prompt)_tokens_total|kv_cache_usage_perc).*$", re.MULTILINE
    )

    id_fields: ClassVar = {"return_token_ids": True}
    can_tokenize = True
    default_completion_tokens = 16

    def take_marks(self, chunk: Json, choice: Json) -> Marks:
        if ids := choice.get("token_ids"):
            choice["token_ids"] = None
        holder = chunk if "delta" in choice else choice
        if prompt := holder.get("prompt_token_ids"):
            holder["prompt_token_ids"] = None
        return Marks(ids or [], prompt)

    def put_ids(self, choice: Json, ids: list[int]) -> None:
        choice["token_ids"] = ids

    async def tokenize(self, ask: Ask, text: str) -> list[int]:
        return list((await ask("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"])

    async def detokenize(self, ask: Ask, ids: list[int]) -> str:
        return str((await ask("/detokenize", {"tokens": ids}))["prompt"])

    def pairing(self, cfg: Config) -> Pairing:
        return "in turn"

    def prefill_body(self, body: Json) -> Json:
        dropped = ("stream_options", "max_completion_tokens", "min_tokens")
        return {name: value for name, value in body.items() if name not in dropped} | {
            "stream": False,
            "max_tokens": 1,
            "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
        }

    def decode_fields(self, answer: Json) -> Json:
        return {"kv_transfer_params": params} if (params := answer.get("kv_transfer_params")) else {}


def _meeting_point(slot: Slot) -> dict[str, object]:
    """Where a group's first rank listens for the others."""
    if not slot.spans_nodes:
        return {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": shown(slot.plan.group_port)}
    if slot.plan.rank != slot.plan.group_rank or not slot.cfg.head:
        raise ConfigError(
            "a vLLM group that spans nodes must begin on the head; give --head, and make it the only "
            "group or choose a --group-size that fits on a node"
        )
    # The head's name may be a proxy's.
    own_host = slot.cfg.advertise_host if slot.cfg.node_rank == 0 else None
    host = own_host or split_address(slot.cfg.head)[0]
    return {"data_parallel_address": host}  # all nodes know vLLM's default port

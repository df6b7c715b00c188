"""The adapter for vLLM."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fastdeploy_dp.checkpoint.download import HubAccess
from fastdeploy_dp.checkpoint.model_spec import read_json
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import FIT_LENGTH, split_address
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import (
    EngineAdapter,
    EngineApi,
    Json,
    Launch,
    LaunchContext,
    ReservePort,
    SamplingDefaults,
    TokenizerFields,
)
from fastdeploy_dp.external.engines.vllm_options import (
    DOWNLOAD_OPTIONS,
    FORMATS_THAT_WE_DOWNLOAD,
    OPTIONS,
    PLAIN_SWITCHES,
    memory_share,
)
from fastdeploy_dp.external.options import as_arguments, format_ports, split_flags
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.control import Pairing
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.weights import RESET_CACHE, LoadWeights

# The size of each replica's KV cache on a CPU. By default, each would take most of the machine's memory.
CPU_CACHE_GIB = "4"
_PLUGIN = "fastdeploy_dp_vllm_plugin"  # the name under which vLLM imports vllm_plugin.py
_DEV_MODE = "VLLM_SERVER_DEV_MODE"  # turns on its control routes


class VllmApi(EngineApi):
    title = "vLLM"
    owned_by = "vllm"
    full_message = re.compile(rb"try again later or on a different instance")  # --max-num-queued-reqs
    cache_isolation = "salt"
    has_agent_apis = True
    # torch.compile shows no compiler process while it traces, or waits for another replica's cache lock.
    slow_first_fields = MappingProxyType({"logprobs": 0})
    # The token counters do not change during a long prefill, but the KV cache's usage does.
    progress_metrics = re.compile(
        r"^vllm:(?:(?:generation|prompt)_tokens_total|kv_cache_usage_perc).*$", re.MULTILINE
    )

    token_id_pattern = re.compile(rb's":(?<=token_ids":) ?\[[\d, ]*\]')
    tokenizer = TokenizerFields("prompt", "add_special_tokens")
    seeds_each_choice = True
    streams_all_logprobs = True
    default_max_tokens = 16
    reasoning_budget_field = "thinking_token_budget"

    def resume_order(self, request: StreamRequest) -> tuple[StrategyName, ...]:
        return "token_ids", "completion", "forced_tokens", "replay"

    def prompt_fields(self, ids: list[int], *, is_chat: bool) -> Json:
        return {"kv_transfer_params": {"prompt_token_ids": ids}} if is_chat else {"prompt": ids}

    def force_tokens(self, body: Json, ids: list[int]) -> Json:
        return body | {"vllm_xargs": (body.get("vllm_xargs") or {}) | {"forced_ids": ids}}

    def weights_calls(self, order: LoadWeights) -> list[tuple[str, Json]]:
        """We do not pause it: that has a barrier in a data-parallel group, and no request runs anyway."""
        load = "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": order.folder}}
        reset = f"{RESET_CACHE}?reset_running_requests=true&reset_external=true", dict[str, Any]()
        return [load] * bool(order.folder) + [reset] * (not order.keeps_cache)

    def pairing(self, cfg: Config) -> Pairing:
        return "in turn"

    def prefill_body(self, body: Json) -> Json:
        dropped = ("stream_options", "max_completion_tokens", "min_tokens")
        return {name: value for name, value in body.items() if name not in dropped} | {
            "stream": False,
            "max_tokens": 1,
            "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
        }

    def decode_fields(self, prefill_answer: Json) -> Json:
        return {"kv_transfer_params": params} if (params := prefill_answer.get("kv_transfer_params")) else {}


class VllmAdapter(EngineAdapter):
    api = VllmApi()
    program = "vllm"
    install_hint = "install vLLM (`pip install vllm`) in any environment, and give its `vllm` as --engine-bin"
    is_container_default = True
    key_variables = ("VLLM_API_KEY",)
    options = OPTIONS
    local_media_flag = "--allowed-local-media-path"
    # vLLM looks for free internal ports from VLLM_PORT upwards, so replicas would race for the same ones.
    unwanted_variables = re.compile("PROMETHEUS_MULTIPROC_DIR|VLLM_PORT")

    def uses_model(self, cfg: Config) -> bool:
        def given(name: str) -> object:
            return OPTIONS.given(name, cfg.engine_options, cfg.engine_args)

        uses_modelscope = (os.environ | cfg.engine_env).get("VLLM_USE_MODELSCOPE", "").lower() in (
            "1",
            "true",
        )
        needs_other_files = (
            any(map(given, DOWNLOAD_OPTIONS)) or given("load_format") not in FORMATS_THAT_WE_DOWNLOAD
        )
        return os.path.exists(os.path.expanduser(cfg.model)) or not (uses_modelscope or needs_other_files)

    def with_extra_ports(self, plan: RankPlan, reserve: ReservePort) -> RankPlan:
        """The side channel's port is part of the key of vLLM's compile cache, so a rank keeps its own."""
        if plan.role == "mixed" or plan.pd_comm_port:
            return plan
        return replace(plan, pd_comm_port=reserve(seed=plan.rank))

    def launch(self, context: LaunchContext) -> Launch:
        cfg, plan = context.cfg, context.plan
        options: dict[str, object] = {
            "host": "127.0.0.1",
            "port": format_ports(plan.engine_port),
            "served_model_name": context.model_name,
            "tensor_parallel_size": 1 if plan.device == "cpu" else context.tp,
            "pipeline_parallel_size": cfg.pp if cfg.pp > 1 else None,
            # A path is that of the revision's own snapshot.
            "revision": None if cfg.revision == "main" or os.path.isabs(cfg.model) else cfg.revision,
            "enable_prompt_tokens_details": True,
            "max_model_len": cfg.max_model_len or (FIT_LENGTH if cfg.fit_model_len else None),
            "max_num_seqs": cfg.max_num_seqs,
            "max_num_batched_tokens": cfg.max_num_batched_tokens,
            "quantization": cfg.quantization,
            "gpu_memory_utilization": memory_share(context.cfg, plan, context.user_args),
            "enable_expert_parallel": cfg.enable_expert_parallel or None,
            "enable_scale_out": cfg.admin_port is not None or None,  # for its own /inference/v1/generate
        }
        if context.shares_experts:
            options |= {"data_parallel_size": plan.group_size, "data_parallel_rank": plan.group_rank}
            options |= _rendezvous_options(context)
        if plan.nodes > 1:
            options |= _spanning_options(context)
        if plan.role != "mixed":
            options |= _transfer_options(context)
        variables = _variables(context)
        if context.shares_experts and plan.device == "gpu" and context.group[1:] and not _uses_ray(context):
            # PyTorch's symmetric memory fails if each member calls its own GPU number 0.
            visible = list(dict.fromkeys(context.group_devices))
            variables |= context.showing(visible)
            options["device_ids"] = ",".join(str(visible.index(device)) for device in plan.devices)
        if has_plugin := cfg.vllm_plugin != "off" and not cfg.relay_only:
            paths = context.environ.get("PYTHONPATH"), str(context.scratch / "plugin")
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return Launch(
            ["serve", cfg.model, *as_arguments(options)],
            _user_options(cfg),
            variables,
            _plugin_files(context.scratch / "plugin") if has_plugin else {},
            _sampling_defaults(context),
            has_plugin=has_plugin,
            returns_routed_experts=bool(_given("enable_return_routed_experts", context)),
        )

    def loads_weights_in_place(self, cfg: Config, plan: Plan) -> bool:
        """Its CPU build (0.32) reports success, but keeps the old output layer if that is tied."""
        config = read_json(Path(cfg.model, "config.json"), required=False) if os.path.isdir(cfg.model) else {}
        if plan.ranks[0].device == "cpu" and config.get("tie_word_embeddings", True):
            return False
        return cfg.admin_port is not None or (os.environ | cfg.engine_env).get(_DEV_MODE) == "1"

    def differences(self, cfg: Config, plan: Plan) -> Iterator[str]:
        if not cfg.cors_origins:
            yield "vLLM lets any web page call the API, and we let none; list their origins in --cors-origins"
        if plan.ranks[0].device == "cpu":
            yield f"vLLM alone would use all cores; here each stage of a rank gets --tp cores, now {cfg.tp}"


def _user_options(cfg: Config) -> dict[str, object]:
    # The hub token goes in the environment, where other users cannot read it. Our quantization overrides.
    left_out = ("hf_token", "quantization") if cfg.quantization else ("hf_token",)
    return {
        name: value
        for name, value in cfg.engine_options.items()
        if name not in left_out
        and not (value is False and (name in PLAIN_SWITCHES or name.startswith("no_")))
    }


def _variables(context: LaunchContext) -> dict[str, str]:
    cfg, plan = context.cfg, context.plan
    defaults, fixed = {"VLLM_NO_USAGE_STATS": "1"}, {"VLLM_RPC_BASE_PATH": str(context.scratch)}
    # Other nodes must reach this address, and Ray knows a node by it. If it is not set, vLLM finds one.
    if not (context.spans_nodes or _uses_ray(context) or _given("nnodes", context) not in (None, "1", 1)):
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    elif cfg.advertise_host:
        defaults["VLLM_HOST_IP"] = cfg.advertise_host
    if plan.device == "cpu":
        if not _given("kv_cache_memory_bytes", context):  # the variable would override that flag
            defaults["VLLM_CPU_KVCACHE_SPACE"] = CPU_CACHE_GIB
        stages = (
            plan.devices[first : first + context.tp] for first in range(0, len(plan.devices), context.tp)
        )
        fixed["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(map(",".join, stages))
    if plan.role != "mixed":
        defaults["VLLM_NIXL_SIDE_CHANNEL_HOST"] = cfg.advertise_host or "127.0.0.1"
        # Between GPUs without NVLink, UCX would read the KV cache over TCP, which is slower than a prefill.
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        # vLLM adds its data-parallel rank to this port, so subtract that first.
        offset = plan.group_rank if context.shares_experts else 0
        fixed["VLLM_NIXL_SIDE_CHANNEL_PORT"] = format_ports(plan.pd_comm_port and plan.pd_comm_port - offset)
    if cfg.admin_port is not None:
        fixed[_DEV_MODE] = "1"
    if token := HubAccess.of(cfg.download_dir, cfg.engine_options).token:
        fixed["HF_TOKEN"] = token
    return {name: value for name, value in defaults.items() if name not in context.environ} | fixed


def _plugin_files(folder: Path) -> dict[Path, str]:
    """The plugin, as an installed package with an entry point.

    vLLM skips such a plugin where it cannot use one, as with a pooling model. Given --logits-processors
    instead, it would refuse to start.
    """
    metadata = folder / f"{_PLUGIN}-1.dist-info"
    return {
        folder / f"{_PLUGIN}.py": Path(__file__).with_name("vllm_plugin.py").read_text(),
        metadata / "METADATA": f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 1\n",
        metadata / "entry_points.txt": f"[vllm.logits_processors]\nforced = {_PLUGIN}:ForcedTokens\n",
    }


def _sampling_defaults(context: LaunchContext) -> SamplingDefaults:
    source = _given("generation_config", context) or "auto"
    in_file: Json = {}
    if source != "vllm":
        with suppress(OSError, ValueError):  # vLLM, too, does without the file
            folder = Path(context.cfg.model if source == "auto" else str(source))
            in_file = dict(json.loads((folder / "generation_config.json").read_bytes()))
    overrides = _json_option("override_generation_config", context)
    config = in_file | overrides
    return SamplingDefaults(
        config.get("max_new_tokens"),
        # The operator's limit is also a cap, while the model's own is only a default.
        (overrides if source in ("auto", "vllm") else config).get("max_new_tokens"),
        bool(config.get("presence_penalty") or config.get("frequency_penalty")),
    )


def _given(name: str, context: LaunchContext) -> Any:
    return OPTIONS.given(name, context.cfg.engine_options, context.user_args)


def _uses_ray(context: LaunchContext) -> bool:
    return bool(_given("distributed_executor_backend", context) == "ray")


def _transfer_options(context: LaunchContext) -> dict[str, object]:
    """Our --kv-transfer-config, with the user's members on top.

    vLLM gathers the flags of the form `--option.member` into one object, which replaces any that was given
    whole. So all go in that form, and the user's own such flags follow them.
    """
    try:
        given = _given("kv_transfer_config", context) or {}
        theirs = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError):
        raise ConfigError("--kv-transfer-config is not a JSON object; check its quoting") from None
    ours = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if context.plan.role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "recompute",
    }
    members = ours | {name: json.dumps(value, default=str) for name, value in theirs.items()}
    return {f"kv_transfer_config.{name}": value for name, value in members.items()}


def _json_option(name: str, context: LaunchContext) -> Json:
    """The user's value, given as `--name '{"member": 1}'` or as `--name.member 1`."""
    found: Json = {}
    for flag in split_flags([*as_arguments(context.cfg.engine_options), *context.user_args]):
        option, _, member = flag.name.partition(".")
        if option == name:
            with suppress(ValueError, TypeError):  # vLLM will say what is wrong
                value = json.loads(str(flag.value))
                found = found | {member: value} if member else dict(value)
    return found


def _rendezvous_options(context: LaunchContext) -> dict[str, object]:
    """The flags that say where the first engine of an expert-parallel group listens for the others."""
    if not context.spans_nodes:
        return {
            "data_parallel_address": "127.0.0.1",
            "data_parallel_rpc_port": format_ports(context.plan.group_port),
        }
    if context.plan.rank != context.plan.group_rank or not context.cfg.head:
        raise ConfigError(
            "the first rank of a vLLM group that spans nodes must be on the head; give --head and use a "
            "single group, or choose a --group-size that fits on one node"
        )
    # The port is left at vLLM's default, which all nodes share.
    return {"data_parallel_address": _host_of_head(context.cfg)}


def _spanning_options(context: LaunchContext) -> dict[str, object]:
    """The flags for one node's part of a copy of the model."""
    cfg, plan = context.cfg, context.plan
    if plan.device == "cpu" and cfg.pp % plan.nodes:
        raise ConfigError(f"on a CPU, each node must hold whole stages; make --pp a multiple of {plan.nodes}")
    is_named = _given("master_addr", context)
    if not is_named and not (cfg.head and plan.group == 0):
        first = plan.rank - plan.group_rank
        remedy = f"--master-addr with the address of node {first}" if first else "--head or --master-addr"
        raise ConfigError(f"vLLM's nodes must know where their copy of the model begins; give {remedy}")
    return {
        "nnodes": plan.nodes,
        "node_rank": plan.group_rank,
        "master_addr": None if is_named else _host_of_head(cfg),
        "headless": not plan.takes_requests or None,
    }


def _host_of_head(cfg: Config) -> str:
    """The host in --head may be a proxy, which the head could not bind. So the head uses its own address."""
    return (cfg.node_rank == 0 and cfg.advertise_host) or split_address(cfg.head or "")[0]


ADAPTER = VllmAdapter()

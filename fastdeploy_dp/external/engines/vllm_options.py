"""What becomes of each option of `vllm serve`. Any option that is not named here is passed on."""

from typing import Any

from fastdeploy_dp.checkpoint.download import HubAccess, has_experts
from fastdeploy_dp.config import values
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.options import (
    COMMON_OPTIONS,
    Applied,
    Draft,
    EngineOptions,
    Interpreted,
    PassedWithNote,
    Refused,
    Rule,
    Unused,
    json_list,
    same_settings,
)
from fastdeploy_dp.host import visible_gpus

# The switches that have no --no- form. In a file, `false` leaves such a switch out.
PLAIN_SWITCHES = ("disable_log_stats", "aggregate_engine_logging", "disable_log_requests")
# With these, vLLM may need other files than we would download, or none. So it downloads the model itself.
DOWNLOAD_OPTIONS = ("tokenizer_revision", "code_revision", "ignore_patterns")
FORMATS_THAT_WE_DOWNLOAD = (None, "auto", "hf", "safetensors", "fastsafetensors", "mistral", "bitsandbytes")
_SHARED_MEMORY = 0.9  # of a GPU, for all its ranks; the rest is for their CUDA contexts

_OWN_SERVERS = Unused("each rank has a vLLM server of its own, and we balance the load among them")
_ENDPOINT: dict[str, Rule] = {
    **same_settings("host", "port", "api_key", "served_model_name", "root_path"),
    **same_settings("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
    "allowed_origins": Applied("cors_origins", json_list),
    "allowed_methods": Applied("cors_methods", json_list),
    "allowed_headers": Applied("cors_headers", json_list),
    "allow_credentials": Applied("cors_credentials"),
    "enable_ssl_refresh": Unused("`fastdeploy-dp reload` loads a renewed certificate"),
    "disable_fastapi_docs": Unused("our /docs stays, behind the API key"),
    "enable_offline_docs": Unused("our /docs loads nothing from other hosts"),
    "h11_max_incomplete_event_size": Unused("our API has limits of its own"),
    "h11_max_header_count": Unused("our API has limits of its own"),
    "middleware": PassedWithNote("where it sees our requests, without the client's address and key"),
    "shutdown_timeout": PassedWithNote("but --drain-timeout decides how long open requests get"),
    "uds": Refused("our API listens on TCP, so give --host and --port"),
    "grpc": Refused("we serve only HTTP"),
    "grpc_port": Refused("we serve only HTTP"),
}
_LAYOUT: dict[str, Rule] = {
    **same_settings("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"),
    **dict.fromkeys(["data_parallel_size_local", "data_parallel_start_rank", "headless"], Interpreted()),
    **dict.fromkeys(["data_parallel_hybrid_lb", "prefill_context_parallel_size"], Interpreted()),
    "data_parallel_rank": Refused("run one launcher on each node, with --dp, --nnodes and --node-rank"),
    "data_parallel_multi_port_external_lb": Applied("multi_api_server"),
    "data_parallel_external_lb": _OWN_SERVERS,
    "data_parallel_supervisor_port": Unused("--probe-port gives the launcher a port for probes"),
    "data_parallel_backend": Unused("we start the ranks; for several nodes, give --nnodes and --node-rank"),
}
_WEIGHTS: dict[str, Rule] = {
    **same_settings("model", "revision", "download_dir"),
    "hf_token": Interpreted(),
    "load_format": Interpreted(),
    "config": Interpreted(),
}
_SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-dp": "data_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-q": "quantization",
    "-asc": "api_server_count",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
}


def _interpret(draft: Draft) -> None:
    def passed_on(name: str) -> Any:
        return OPTIONS.given(name, draft.options, draft["engine_args"])

    _divide_ranks_among_nodes(draft)
    draft.default_head(passed_on("master_addr") or passed_on("data_parallel_address"))
    if passed_on("nnodes"):  # after --, so the user starts vLLM's other nodes
        _leave_stages_to_vllm(draft)
    elif draft.options.pop("headless", False) and not draft["node_rank"]:
        raise ConfigError("--headless is for a node other than the first; add --node-rank, or drop it")
    if passed_on("distributed_executor_backend") == "ray":
        _check_ray_executor(draft)
    if (_take_number(draft, "prefill_context_parallel_size") or 1) > 1:
        raise ConfigError("--prefill-context-parallel-size: the plan has no devices for it; use --tp or --pp")
    _share_experts_as_vllm_does(draft)
    if draft["share_devices"] and draft["device"] != "cpu":
        # vLLM counts all the memory that its GPU loses during its start as its own.
        draft.settings.setdefault("start_concurrency", 1)
    if draft["generation_config"] == "off":
        draft.settings["generation_config"] = "vllm"  # vLLM's word for it


def _take_number(draft: Draft, name: str) -> int | None:
    value = draft.options.pop(name, None)
    return None if value is None else values.checked(flag(name), values.integer(0), value, quote=True)


def _divide_ranks_among_nodes(draft: Draft) -> None:
    """vLLM counts a node's ranks and names the first. We count the nodes and name this one."""
    settings, dp = draft.settings, draft["dp"]
    local = _take_number(draft, "data_parallel_size_local")
    start = _take_number(draft, "data_parallel_start_rank") or 0
    if local is None and start:
        raise ConfigError("--data-parallel-start-rank needs --data-parallel-size-local; add that")
    if local is not None:
        if dp == "auto" or not local or dp % local or start % local:
            raise ConfigError(
                f"--data-parallel-size-local {local}: every node must run the same number of ranks; "
                "give a number above 0 that divides --data-parallel-size and --data-parallel-start-rank"
            )
        settings.setdefault("nnodes", dp // local)
        settings.setdefault("node_rank", start // local)
    is_hybrid = draft.options.pop("data_parallel_hybrid_lb", False)
    if draft["node_rank"] and (is_hybrid or (start and not draft.options.get("headless"))):
        settings.setdefault("serve_api", True)


def _leave_stages_to_vllm(draft: Draft) -> None:
    if "pp" in draft.settings:
        draft.options["pipeline_parallel_size"] = draft.settings.pop("pp")


def _check_ray_executor(draft: Draft) -> None:
    if draft["nnodes"] > 1 and draft["dp"] != "auto" and draft["dp"] < draft["nnodes"]:
        raise ConfigError(
            "--distributed-executor-backend ray: with --nnodes we start each node's part; drop it"
        )
    gpus = len(draft["device_ids"] or (visible_gpus().ids if draft["device"] != "cpu" else ()))
    if draft["nnodes"] == 1 and draft["tp"] <= gpus < draft["tp"] * draft["pp"]:
        _leave_stages_to_vllm(draft)
        draft.notes.append(
            "vLLM places its later stages on your Ray cluster, where we neither watch nor clean up; "
            "to have every node supervised, use --nnodes instead of Ray"
        )


def _share_experts_as_vllm_does(draft: Draft) -> None:
    """`vllm serve -dp N` cuts each expert into N slices, unless --enable-expert-parallel deals them out."""
    settings = draft.settings
    if draft["dp"] == 1 or (draft["dp"] == "auto" and not draft.has_engines_dp):
        return
    if draft["prefill"] or draft["enable_expert_parallel"] or "share_experts" in settings:
        return
    hub = HubAccess.of(draft["download_dir"], draft.options)
    download = draft.may_download and draft.has_engines_dp
    found = has_experts(draft["model"], draft["revision"], hub, download=download)
    if not draft.has_engines_dp:
        if found:
            draft.notes.append(
                "each rank holds all of this model's experts; to share them as `vllm serve` does, add "
                "--share-experts, and to silence this, --no-share-experts"
            )
    elif found is None:
        draft.notes.append(
            "the model's config.json is not on this machine, so this plan is for a dense model; "
            "the ranks of a mixture-of-experts model would share its experts, as one group"
        )
    elif found:
        settings["share_experts"] = True
        draft.notes.append(
            "as in vLLM, the ranks share this model's experts, so they restart together; "
            "--no-share-experts gives each a full copy, so that the others go on when one is lost"
        )


def memory_share(cfg: Config, plan: RankPlan, arguments: tuple[str, ...]) -> float | None:
    """For ranks that share a GPU. By default each would demand 92% of it, and the second could not start."""
    is_given = OPTIONS.given("gpu_memory_utilization", cfg.engine_options, arguments)
    return None if plan.ranks_on_gpu == 1 or is_given else round(_SHARED_MEMORY / plan.ranks_on_gpu, 3)


OPTIONS = EngineOptions(
    _ENDPOINT | _LAYOUT | _WEIGHTS,
    _SHORT_FLAGS,
    takes_abbreviations=True,
    also_ours=(
        *COMMON_OPTIONS,
        *("nnodes", "node_rank", "api_server_count", "generation_config", "otlp_traces_endpoint"),
    ),
    splits_key_variable=False,
    interpret=_interpret,
)

"""The adapter for llama.cpp's llama-server."""

import re
from itertools import product
from pathlib import Path

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import (
    EngineAdapter,
    EngineApi,
    Json,
    Launch,
    LaunchContext,
    PostJson,
    SamplingDefaults,
    TokenizerFields,
    UnsupportedField,
)
from fastdeploy_dp.external.options import (
    Applied,
    EngineOptions,
    Refused,
    as_arguments,
    format_ports,
    same_settings,
)
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.proxy import StrategyName

SLOTS_PER_CORE = 4  # a slot is llama-server's term for a sequence that it can run at once with others

# Any option that is not named here is passed on.
_OPTIONS = EngineOptions(
    {
        **same_settings("host", "port", "api_key_file", "model"),
        "api_key": Applied("api_key", lambda keys: str(keys).split(",")),
        "ssl_cert_file": Applied("ssl_certfile"),
        "ssl_key_file": Applied("ssl_keyfile"),
        "api_prefix": Applied("root_path"),
        "alias": Applied("served_model_name", lambda names: str(names).split(",")),
        "hf_repo": Applied("model"),
        "parallel": Applied("max_num_seqs"),
        "model_url": Refused("download the file, and give it as --model"),
    },
    {
        "-m": "model",
        "-mu": "model_url",
        "-hf": "hf_repo",
        "-hfr": "hf_repo",
        "-a": "alias",
        "-np": "parallel",
        "-cram": "cache_ram",
        "-n": "n_predict",
        "--predict": "n_predict",
    },
)


# It answers these with 500: messages that the template refuses, media that the model cannot take, and so on.
_CLIENTS_FAULT = re.compile(
    rb"While executing |Failed to parse (messages|tools|tool call arguments)|Invalid base64|Only no echo"
    rb"|json\.exception\.(type_error\.302|out_of_range)| input is not supported|Failed to load image"
    rb"|is too large to process|Unsupported param|Cannot (specify|use both)"
)


class LlamaServerApi(EngineApi):
    title = "llama-server"
    owned_by = "llamacpp"
    full_message = re.compile(rb"Context size has been exceeded")  # every slot gets this at once
    cache_isolation = "slots"

    def adapt_request(self, body: Json, *, is_chat: bool) -> Json:
        """It takes the choice of one named tool for `auto`."""
        match body:
            case {"tool_choice": {"function": {"name": name}}, "tools": list(tools)} if is_chat:
                if not (named := [tool for tool in tools if _name_of(tool) == name]):
                    raise UnsupportedField(
                        "tool_choice", "asks for a tool that is not in tools; add it there"
                    )
                return body | {"tools": named, "tool_choice": "required", "parallel_tool_calls": False}
        return body

    pause_routes = ()
    has_agent_apis = True
    progress_metrics = re.compile(r"^llamacpp:n_decode_total.*$", re.MULTILINE)
    # No counter changes while it processes a batch or an image, and on a CPU that can take minutes.
    cpu_time_is_progress = True

    def client_error_status(self, status: int, body: bytes) -> int | None:
        return 400 if _CLIENTS_FAULT.search(body) else super().client_error_status(status, body)

    def corrected_chat_answer(self, body: Json, answer: bytes) -> bytes:
        """It repeats the assistant's message that it was asked to continue."""
        if not body.get("continue_final_message") or (last := body["messages"][-1])["role"] != "assistant":
            return answer
        parsed = msgspec.json.decode(answer, type=Json)
        for choice, name in product(parsed["choices"], ("reasoning_content", "content")):
            begun, whole = _text_of(last.get(name)), choice["message"].get(name)
            if whole and (repeated := next(filter(whole.startswith, (begun, begun.strip())), None)):
                rest = whole.removeprefix(repeated)
                choice["message"][name] = rest if rest.strip() else ""  # the template adds a line break
        return msgspec.json.encode(parsed)

    def usage(self, event: Json) -> Json | None:
        if event.get("usage") or not (timings := event.get("timings")):
            return event.get("usage")
        cached = max(timings.get("cache_n", 0), 0)
        return {
            "prompt_tokens": timings["prompt_n"] + cached,
            "completion_tokens": timings["predicted_n"],
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    tokenizer = TokenizerFields("content", "parse_special")
    seeds_each_choice = True
    reasoning_budget_field = "thinking_budget_tokens"

    def resume_order(self, request: StreamRequest) -> tuple[StrategyName, ...]:
        """Its streams lack the ids of many tokens, so all of these work from the text."""
        return ("prefill", "completion", "replay") if request.is_chat else ("token_ids", "replay")

    def prefill_answer(self, body: Json, reasoning: str, content: str, *, is_reasoning: bool) -> Json:
        *earlier, last = body["messages"]
        if last.get("role") != "assistant":
            earlier, last = body["messages"], {"role": "assistant"}
        # The client may have begun the answer itself.
        last = last | {"content": _text_of(last.get("content")) + content}
        if reasoning:
            last["reasoning_content"] = (last.get("reasoning_content") or "") + reasoning
        return body | {
            "messages": [*earlier, last],
            "add_generation_prompt": False,
            "continue_final_message": "reasoning_content" if is_reasoning else "content",
        }

    async def prompt_ids(self, post: PostJson, body: Json) -> list[int]:
        prompt = (await post("/apply-template", body))["prompt"] if "messages" in body else body["prompt"]
        if isinstance(prompt, list):
            return prompt
        return list((await post("/tokenize", {"content": prompt, "add_special": True}))["tokens"])


class LlamaServerAdapter(EngineAdapter):
    api = LlamaServerApi()
    program = "llama-server"
    install_hint = "install llama.cpp (conda-forge has it), or give its `llama-server` as --engine-bin"
    key_variables = ("LLAMA_API_KEY",)
    options = _OPTIONS
    unwanted_variables = re.compile(r"LLAMA_ARG_\w+")  # each stands for a flag, and could contradict the plan
    local_media_flag = "--media-path"

    def model_options(self, cfg: Config, model: Path) -> dict[str, str]:
        """Adds a vision model's projector, if one lies beside the model's file.

        That is not done if the user named a single file, since a projector beside it may be another model's.
        """
        if Path(cfg.model).expanduser().is_file():
            return {}
        projector = min(model.parent.glob("mmproj*.gguf"), default=None)
        return {"mmproj": str(projector)} if projector else {}

    def launch(self, context: LaunchContext) -> Launch:
        cfg, plan = context.cfg, context.plan
        if plan.role != "mixed" or cfg.spreads_experts:
            raise ConfigError("llama-server runs only independent, mixed ranks; use vllm or fastdeploy")
        if cfg.quantization:
            raise ConfigError("llama-server does not quantize; name a quantized GGUF file in --model")
        cores = len(plan.devices) if plan.device == "cpu" else None
        asked = str(_OPTIONS.given("parallel", {}, context.user_args))  # in a rolling restart's arguments
        slots = cfg.max_num_seqs or (int(asked) if asked.isdigit() else SLOTS_PER_CORE * (cores or 1))
        options = {
            "model": cfg.model,
            "host": "127.0.0.1",
            "port": format_ports(plan.engine_port),
            "alias": context.model_name,
            "metrics": True,
            "threads": cores,
            "parallel": slots,
            # llama-server divides `ctx_size` among its slots. With `kv_unified`, they share all of it.
            "ctx_size": cfg.max_model_len and cfg.max_model_len * slots,
            "kv_unified": None if cfg.max_model_len else True,
            "batch_size": cfg.max_num_batched_tokens,
            # Its prompt cache in host memory serves all slots, so it would cross between key names.
            "cache_ram": 0 if cfg.api_key_file else None,
            "slot_save_path": None if _given(context, "slot_save_path") else str(context.scratch),
        }
        ours = ("otlp_traces_endpoint", "download_dir")  # we act on these, and it would refuse to start
        host_cache = _given(context, "cache_ram") or str(options["cache_ram"])
        limit = _given(context, "n_predict")
        return Launch(
            list(as_arguments(options)),
            {name: value for name, value in cfg.engine_options.items() if name not in ours},
            defaults=SamplingDefaults(int(limit) if limit.isdigit() else None),
            saves_slots=bool(options["slot_save_path"]),
            max_sequences=slots,
            shares_context=not cfg.max_model_len,
            private_slots=slots if host_cache == "0" else 0,
        )


def _text_of(content: str | list[Json] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _name_of(tool: object) -> object:
    match tool:
        case {"function": {"name": name}}:
            return name
    return None


def _given(context: LaunchContext, name: str) -> str:
    """The user's value for one of its options, or else empty."""
    return str(_OPTIONS.given(name, context.cfg.engine_options, context.user_args) or "")


ADAPTER = LlamaServerAdapter()

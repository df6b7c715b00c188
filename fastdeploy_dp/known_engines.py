"""The one list of the engines that `--engine` accepts.

Each external engine has a row here and a module of the same name in `external/engines/`. The row holds only
what the plan and the model download must know, because those are in lower layers and cannot import that
module. Everything else about an engine belongs in the module.
"""

from dataclasses import dataclass

BUILTIN_ENGINE = "paddle"
AUTO_ENGINE = "auto"  # replaced with another name when the settings are read


@dataclass(frozen=True)
class EngineTraits:
    # Whether it is normally run on a CPU. For any other engine, a dry run on a machine without GPUs assumes
    # that the plan is meant for a machine that has them.
    made_for_cpu: bool = False
    # The memory that `--dp auto` sets aside for each CPU rank. The default allows for a copy of the weights
    # in every rank. Ranks that map one shared file need only their heap and a modest KV cache.
    cpu_rank_bytes: int = 6 << 30
    # Whether it loads one GGUF file. Other engines load a Hugging Face folder.
    loads_gguf: bool = False
    # Whether it can get models from elsewhere than the Hugging Face hub. If so, a failed download is only a
    # warning, and the engine is given the model's name.
    has_other_model_sources: bool = False
    # Whether `--model` may be any text, even one that looks like the path of a missing file.
    accepts_any_model_name: bool = False
    # Whether a copy of the model can be cut into pipeline stages, and whether it can span several nodes.
    has_pipeline_stages: bool = False
    can_span_nodes: bool = False
    # Whether, with the `ipc` transport, a prefill rank maps a decode rank's GPU memory once and for good.
    maps_decode_memory: bool = False


KNOWN_ENGINES = {
    BUILTIN_ENGINE: EngineTraits(made_for_cpu=True, cpu_rank_bytes=1 << 30),
    "vllm": EngineTraits(has_pipeline_stages=True, can_span_nodes=True),
    "fastdeploy": EngineTraits(has_other_model_sources=True, can_span_nodes=True, maps_decode_memory=True),
    "llama": EngineTraits(made_for_cpu=True, cpu_rank_bytes=1 << 30, loads_gguf=True),
    "command": EngineTraits(
        has_other_model_sources=True, accepts_any_model_name=True, has_pipeline_stages=True
    ),
}
EXTERNAL_ENGINES = tuple(name for name in KNOWN_ENGINES if name != BUILTIN_ENGINE)

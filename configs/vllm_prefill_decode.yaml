# vLLM with one prefill rank on two GPUs and two decode ranks on one each. It needs the package nixl.
# This example has not been run.
#   fastdeploy-dp serve --config configs/vllm_prefill_decode.yaml --engine-bin ~/vllm/bin/vllm
engine: vllm
model: Qwen/Qwen3-8B
translate_apis: true         # so that Responses and Messages use the prefill rank too
gpu_memory_utilization: 0.9  # keys that are not ours become vLLM's flags
prefill:
  dp: 1
  tp: 2
  engine_args: --max-num-batched-tokens 16384
decode:
  dp: 2

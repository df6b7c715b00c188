# Any OpenAI-compatible server can be a rank. Each sees only its own devices. This example has not been run.
#   fastdeploy-dp serve --config configs/sglang.yaml
engine: command
model: Qwen/Qwen3-8B
dp: 2
tp: 2
translate_apis: true
engine_command: >
  python3 -m sglang.launch_server --model-path {model} --served-model-name {name}
  --host 127.0.0.1 --port {port} --tp-size {tp} --enable-metrics

# One rank on each of a node's eight GPUs, open to the network. Needs paddlepaddle-gpu
# in place of paddlepaddle, and has not been run. Keep the key out of this file:
#   FD_DP_API_KEY=... fastdeploy-dp serve --config configs/gpu_node.yaml
model: Qwen/Qwen3-4B
device: gpu
dp: 8               # or auto: one rank per visible GPU
min_ready_ranks: 7  # start even if one GPU is dead; its rank is retried at long intervals
max_model_len: 8192
host: 0.0.0.0
port: 8000

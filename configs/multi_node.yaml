# Sixteen ranks on two nodes of eight GPUs. Every node reads this file, with its own --node-rank.
# This version can only plan this shape; a start is refused.
#   fastdeploy-dp serve --config configs/multi_node.yaml --node-rank 1 --dry-run
model: Qwen/Qwen3-4B
device: gpu
dp: 16  # on all nodes together
nnodes: 2
# A list as long as one node's ranks is used again on each node.
engine_worker_queue_port: [6100, 6101, 6102, 6103, 6104, 6105, 6106, 6107]

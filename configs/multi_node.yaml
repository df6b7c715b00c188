# Sixteen ranks on two nodes of eight GPUs. Every node reads this file, with its own --node-rank
# and the same FD_DP_CLUSTER_SECRET. Node 0 serves the API. It has not been run on GPUs.
#   fastdeploy-dp serve --config configs/multi_node.yaml --node-rank 0
model: Qwen/Qwen3-4B
device: gpu
dp: 16  # on all nodes together
nnodes: 2
head: 10.0.0.1:7000  # node 0's address
# For a firewall; otherwise free ports are chosen. A list as long as one node's ranks is used on each node.
engine_worker_queue_port: [6100, 6101, 6102, 6103, 6104, 6105, 6106, 6107]

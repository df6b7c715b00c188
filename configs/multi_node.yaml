# Sixteen ranks on two nodes of eight GPUs. Every node reads this file, with its own --node-rank
# and the same FD_DP_CLUSTER_SECRET. Node 0 is the head, and serves the API. Node 1 is a worker node.
# This example has not been run on GPUs.
#   fastdeploy-dp serve --config configs/multi_node.yaml --node-rank 0
model: Qwen/Qwen3-4B
device: gpu
dp: 16  # the total over all nodes
nnodes: 2
head: 10.0.0.1:7000  # node 0's address
# Set these if a firewall needs known ports; otherwise free ones are chosen. A list with one port for each
# of a node's ranks is reused on every node.
engine_worker_queue_port: [6100, 6101, 6102, 6103, 6104, 6105, 6106, 6107]

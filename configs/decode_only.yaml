# The decode half of a pair of launchers; prefill_only.yaml is the other.
# This version can only plan this shape; a start is refused.
#   fastdeploy-dp serve --config configs/decode_only.yaml --dry-run
engine: fastdeploy
model: baidu/ERNIE-4.5-0.3B-PT
splitwise_role: decode
scheduler_name: splitwise
dp: 4
device_ids: [4, 5, 6, 7]
port: 8200
engine_worker_queue_port: [6120, 6121, 6122, 6123]
rdma_comm_ports: [7200, 7201, 7202, 7203]
pd_comm_port: [2500, 2600, 2700, 2800]  # a list gives each rank its own entry

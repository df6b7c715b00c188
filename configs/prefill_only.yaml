# The prefill half of a pair of launchers; decode_only.yaml is the other. Their devices
# and ports differ, so both fit on one node.
# This version can only plan this shape; a start is refused.
#   fastdeploy-dp serve --config configs/prefill_only.yaml --dry-run
engine: fastdeploy
model: baidu/ERNIE-4.5-0.3B-PT
splitwise_role: prefill
scheduler_name: splitwise  # node ids end in _<rank>
dp: 4
device_ids: [0, 1, 2, 3]
port: 8100
engine_worker_queue_port: [6110, 6111, 6112, 6113]
rdma_comm_ports: [7100, 7101, 7102, 7103]
pd_comm_port: 2400

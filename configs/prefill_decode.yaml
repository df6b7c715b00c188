# Prefill and decode ranks from one launcher, on six GPUs.
# This version can only plan this shape; a start is refused.
#   fastdeploy-dp serve --config configs/prefill_decode.yaml --dry-run
engine: fastdeploy
model: baidu/ERNIE-4.5-0.3B-PT
prefill:
  dp: 2
  tp: 2
decode:
  dp: 2
  tp: 1
rdma_comm_ports: [7100, 7101, 7102, 7103, 7104, 7105]  # one per device
pd_comm_port: 2400                                     # rank r gets 2400 + r
cache_transfer_protocol: [ipc, rdma]

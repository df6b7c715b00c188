# The prefill half of a pair of launchers. It joins the head from decode_only.yaml as a worker node.
#   fastdeploy-dp serve --config configs/prefill_only.yaml
head: 127.0.0.1:7000
splitwise_role: prefill
dp: 2
# If these are left out, free ports are chosen.
engine_worker_queue_port: [6110, 6111]
rdma_comm_ports: [7100, 7101]
pd_comm_port: 2400  # rank r gets 2400 + r

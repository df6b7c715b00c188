# The decode half of a pair of launchers; prefill_only.yaml is the other. Start this one first:
# the launcher that binds the `head` address serves the API. Across hosts, set it to this host's address, and
# give both launchers the same FD_DP_CLUSTER_SECRET.
#   fastdeploy-dp serve --config configs/decode_only.yaml
head: 127.0.0.1:7000
splitwise_role: decode
dp: 2
# If these are left out, free ports are chosen.
rdma_comm_ports: [7200, 7201]
pd_comm_port: [2500, 2600]  # a list gives each rank its own entry

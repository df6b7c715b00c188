# FastDeploy's multi-API-server mode: each rank has a port. A port prefers its own rank,
# and falls back to the others while that one restarts.
#   fastdeploy-dp serve --config configs/server_per_rank.yaml
dp: 4
ports: [8100, 8101, 8102, 8103]
# To get the same without a list, set `port: 8100` and FD_ENABLE_MULTI_API_SERVER=1.

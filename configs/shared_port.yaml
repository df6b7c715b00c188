# Several API servers on one port, for when tokenizing and streaming need more than one core.
# Each server uses every rank. Limits, /status and /metrics apply to the whole deployment.
#   fastdeploy-dp serve --config configs/shared_port.yaml
dp: 4
port: 8000
api_server_count: 4
max_concurrency: 2048  # open sequences over all API servers; further requests get 429

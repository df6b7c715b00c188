# Several API processes on one port, for when tokenizing and streaming outgrow one core.
# Each reaches every rank; limits, /status and /metrics are the whole deployment's.
#   fastdeploy-dp serve --config configs/shared_port.yaml
dp: 4
port: 8000
api_server_count: 4
max_concurrency: 2048  # open sequences over all API processes; beyond it, 429

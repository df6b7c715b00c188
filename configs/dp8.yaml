# Eight ranks behind one endpoint. CPU ranks share one copy of the weights, and share
# cores too where there are fewer than eight.
#   fastdeploy-dp serve --config configs/dp8.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
dp: 8
max_num_seqs: 16       # per rank
kv_cache_tokens: 8192  # per rank; left out, it is sized from free memory
start_concurrency: 4   # ranks that load at once

# Eight ranks behind one endpoint. CPU ranks share one copy of the weights. On a machine
# with fewer than eight cores, they share cores too.
#   fastdeploy-dp serve --config configs/dp8.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
dp: 8
max_num_seqs: 16       # per rank
kv_cache_tokens: 8192  # per rank; if left out, it is sized from free memory
start_concurrency: 4   # how many ranks load the model at the same time

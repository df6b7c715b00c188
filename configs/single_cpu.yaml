# One rank on the CPU: the smallest deployment.
#   fastdeploy-dp serve --config configs/single_cpu.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
dp: 1
tp: 1  # on a CPU, the number of cores for each rank
max_model_len: 2048

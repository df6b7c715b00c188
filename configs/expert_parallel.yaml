# A mixture-of-experts model, in the style of FastDeploy's own files: long key names, and lists as
# comma-separated strings.
# Expert-parallel ranks depend on each other, so they form one group that restarts as a unit.
# This example has not been run.
#   fastdeploy-dp serve --config configs/expert_parallel.yaml --engine-bin ~/fastdeploy/bin/python
engine: fastdeploy
model: baidu/ERNIE-4.5-21B-A3B-Paddle
data_parallel_size: 4
tensor_parallel_size: 2
enable_expert_parallel: True
engine_worker_queue_port: "6118,6119,6110,6111"
max_model_len: 32768
max_num_seqs: 128

# These are passed on to the engine, like every key that is not one of our settings.
gpu_memory_utilization: 0.9
quantization: wint8
graph_optimization_config:
  use_cudagraph: True

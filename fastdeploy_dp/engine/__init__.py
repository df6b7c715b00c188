"""The built-in engine. It runs on kernels that it compiles itself on a CPU, and on Paddle on a GPU.

Start reading at `Engine.step` in engine.py, which schedules a batch (scheduler.py), runs the model on it
(model.py, kernels/) and samples the next tokens (sampler.py).
"""

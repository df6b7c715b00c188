"""Thin layers that run a launcher for another program: a Python pipeline, Ray, RunPod or SageMaker."""

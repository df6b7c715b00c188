"""Inspects this machine: its devices, cores, memory, limits and PaddlePaddle build."""

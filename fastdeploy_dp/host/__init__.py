"""What this machine has: devices, cores, memory and a PaddlePaddle build."""

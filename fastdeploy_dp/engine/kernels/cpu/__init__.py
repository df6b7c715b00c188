"""Tuned CPU kernels, generated for the host's vector width when the engine starts."""

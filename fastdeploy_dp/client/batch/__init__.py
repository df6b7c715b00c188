"""Batch inference: the `BatchClient` class, and the resumable jobs of the `batch` command."""

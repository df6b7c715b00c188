"""The parts of `BatchClient` and of the `batch` command."""

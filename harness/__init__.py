"""What the tests and the benchmarks share: tiny models, and ways to start a deployment or an engine."""

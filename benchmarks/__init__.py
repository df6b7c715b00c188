"""Measurements, each against its baseline in the same run. Run one with `python -m benchmarks.NAME`."""

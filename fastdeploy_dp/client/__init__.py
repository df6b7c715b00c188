"""Clients of a running deployment: operator commands, batch jobs, the benchmark and the drill."""

"""The load generator behind the `bench` command."""

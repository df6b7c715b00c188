"""The `drill` command: injects faults into a deployment under load, and checks every response."""

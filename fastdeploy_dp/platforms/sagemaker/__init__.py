"""SageMaker's container contract. `settings` is for the launcher; the rest runs in each API server."""

"""SageMaker's container contract. `settings` runs in the launcher, and the rest in each API server."""

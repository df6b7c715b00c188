"""The model's operations: one interface, with tuned CPU kernels (cpu/) and plain Paddle (plain/)."""

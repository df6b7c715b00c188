"""The model's hot spots: one interface, in plain Paddle and tuned for the CPU."""

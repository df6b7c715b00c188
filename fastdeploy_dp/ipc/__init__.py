"""What processes agree on: messages, shared memory and the run folder."""

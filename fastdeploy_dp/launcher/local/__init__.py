"""The processes on this node: when to start and stop them, and the code that does it."""

"""Other programs' OpenAI-compatible servers: how to start one, and how to talk to it."""

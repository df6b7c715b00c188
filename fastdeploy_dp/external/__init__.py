"""External engines: how a rank starts another program's OpenAI-compatible server, and how it talks to it."""

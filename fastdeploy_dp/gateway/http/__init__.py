"""Connections, the API key, request logs and server-sent events."""

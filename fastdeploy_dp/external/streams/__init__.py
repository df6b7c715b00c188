"""Relays the server-sent events of an external engine to a client."""

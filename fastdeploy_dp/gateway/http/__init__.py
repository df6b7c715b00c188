"""Connections, a request with its log line and spans, and a response with its server-sent events."""

"""/status, /metrics and the status page."""

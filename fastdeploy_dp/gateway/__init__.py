"""The API server: HTTP, tokenizing, routing and failover."""

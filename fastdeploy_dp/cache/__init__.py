"""The KV cache's bookkeeping."""

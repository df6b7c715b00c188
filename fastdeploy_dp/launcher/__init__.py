"""The supervisor: starts, watches, restarts and stops a node's processes."""

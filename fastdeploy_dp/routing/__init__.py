"""Which rank gets a request. Pure policies."""

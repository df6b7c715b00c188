"""Requests for the built-in engine: text becomes token ids here, and token ids become text."""

"""Grammars that hold an answer to a JSON schema or to tool calls."""

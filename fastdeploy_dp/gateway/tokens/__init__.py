"""Requests for the built-in engine, which travel as token ids."""

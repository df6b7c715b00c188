"""Reads the options that users wrote for an external engine, and turns some of them into our settings."""

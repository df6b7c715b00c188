"""Merges flags, variables and a YAML file into one frozen Config, and plans the ranks from it."""

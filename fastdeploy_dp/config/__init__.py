"""Flags, variables and YAML to one frozen Config, and a Config to one plan per rank."""

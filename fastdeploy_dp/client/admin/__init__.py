"""The operator's side of a deployment: finding its launcher, sending commands and reading its status."""

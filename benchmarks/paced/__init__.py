"""Doubles that compute nothing and give each open stream a token at a fixed interval."""

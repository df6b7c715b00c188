"""What an operator can ask of a running launcher."""

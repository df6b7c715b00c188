"""Which rank runs a request, and what happens when that rank fails."""

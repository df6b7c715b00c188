"""One rank: an engine behind a ZMQ intake."""

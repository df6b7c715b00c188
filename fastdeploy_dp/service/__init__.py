"""A rank: the process that takes requests from API servers over ZMQ and has an engine answer them."""

"""Relays an engine's server-sent events to a client, and resumes a stream that another rank began.

The `relay` keeps the raw events that the client has received. When the stream moves, `resume` reads them into
a `transcript`, picks one of the `strategies`, and makes the new events read as the rest of the answer.
"""

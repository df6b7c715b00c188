"""Resumes a stream that another rank began.

The API server keeps the raw events that the client has received. When the stream moves, it reads
them into a `transcript`, picks one of the `strategies`, and has the `stitcher` make the engine's new events
look like the rest of the first answer. `resume` drives these steps. At the start, `check` finds out which
strategies work with the model.
"""

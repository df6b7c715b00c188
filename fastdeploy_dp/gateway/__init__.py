"""An API server.

A request goes through middleware.py and app.py to a model's handler, which reads it with protocols/ and hands
jobs to dispatch/. pyproject.toml lists the layers, and `make lint` checks them.

The dispatcher has that model's backend send each job to a rank. builtin/ has the handler and the backend for
the built-in engine, and proxy/ those for external engines.

api_error.py, body.py and gateway.py are public: `api_extension` hooks use them.
"""

"""An API server.

A request goes from http/ to a model's handler, which reads it with protocols/ and hands jobs to dispatch/.
The dispatcher has that model's backend send each job to a rank. builtin/ has the handler and the backend for
the built-in engine, and proxy/ those for external engines.

api_error.py, body.py and gateway.py are public: `api_extension` hooks use them.
"""

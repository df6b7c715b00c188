"""Requests for an external engine, which are forwarded as the client wrote them."""

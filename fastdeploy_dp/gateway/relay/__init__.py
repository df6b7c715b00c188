"""Requests for an external engine, which travel as the client wrote them."""

"""Forwards a request to another route of the same API server, without opening a connection."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send


class ForwardedResponse(Response):
    """Responds with whatever `POST route` returns for `body`, whether that is streamed or not."""

    def __init__(self, route: str, body: bytes) -> None:
        super().__init__()
        self._route = route
        self._request_body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._request_body, "more_body": False}]

        async def receive_body_first() -> Message:
            return unread.pop() if unread else await receive()

        ours = {
            b"content-type": b"application/json",
            b"content-length": b"%d" % len(self._request_body),
            b"content-encoding": b"identity",
        }
        request = {
            **scope,
            "method": "POST",
            "path": self._route,
            "raw_path": self._route.encode(),
            "query_string": b"",
            "headers": [*{**dict(scope["headers"]), **ours}.items()],
        }
        await scope["app"].router(request, receive_body_first, send)

    async def collect(self, request: Request) -> Response:
        """Runs the request and buffers the response, for a caller that has to inspect it."""
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self(request.scope, request.receive, keep)
        start, *pieces = messages
        response = Response(b"".join(piece.get("body", b"") for piece in pieces), start["status"])
        response.raw_headers = list(start["headers"])
        return response

"""Lets pages from the origins in --cors-origins call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_EXPOSED = ("x-request-id", "x-dp-rank", "retry-after", "x-should-retry")


def allow_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Goes outside the key check: a preflight has no key, and a page must be able to read a 401."""
    if not origins:
        return app
    as_browsers_write = [origin.lower().rstrip("/") for origin in origins]
    return CORSMiddleware(app, as_browsers_write, ["GET", "HEAD", "POST"], ["*"], expose_headers=_EXPOSED)

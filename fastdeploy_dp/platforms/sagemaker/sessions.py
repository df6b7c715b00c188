"""Stateful sessions, which are shared by all API servers and are each pinned to one rank.

A session is a folder named after its id, and the id contains the rank and the expiry time. So no process
keeps any state, and no lock is needed.
"""

import os
import re
import secrets
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.platforms.sagemaker.standards import (
    SageMakerSessionHeader,
    session_handlers,
    session_store,
)

MAX_SESSIONS = 10_000
HEADER: str = SageMakerSessionHeader.SESSION_ID
_NEW = "NEW_SESSION"
_ID = re.compile(r"(?P<rank>[0-9]{1,4})-(?P<expiry>[0-9]{1,12})-[0-9a-f]{32}")


class SessionStore:
    """Has the interface of the standards package's store, so that its handlers and user scripts work."""

    def __init__(self, folder: Path, lifetime: int, gateway: Gateway) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._lifetime = lifetime
        self._gateway = gateway

    def sweep(self) -> Counter[int]:
        """Removes the sessions that have expired. Returns how many are left, by rank."""
        left: Counter[int] = Counter()
        self._folder.mkdir(mode=0o700, exist_ok=True)  # it is lost if the run folder is deleted
        for parts in filter(None, map(_ID.fullmatch, os.listdir(self._folder))):
            if int(parts["expiry"]) > time.time():
                left[int(parts["rank"])] += 1
            else:
                self.close_session(parts.string)
        return left

    def create_session(self) -> Any:
        """Prefers a rank that is not prefill-only, then a ready one, then the one with fewest sessions."""
        counts, members = self.sweep(), self._gateway.membership.members
        member = min(members, key=lambda m: (m.role == "prefill", m.state != "ready", counts[m.rank]))
        expiry = int(time.time()) + 1 + self._lifetime
        session_id = f"{member.rank}-{expiry}-{secrets.token_hex(16)}"
        (self._folder / session_id).mkdir()
        return self.get_session(session_id)

    def get_session(self, session_id: str | None) -> Any:
        """Returns None for a request without a session. Raises ValueError for an unknown or expired id."""
        if not session_id or session_id == _NEW:
            return None
        parts = _ID.fullmatch(session_id)
        if not parts or int(parts["expiry"]) <= time.time() or not (self._folder / session_id).is_dir():
            raise ValueError("the session is unknown, closed or expired; open a new one")
        return session_store.Session(session_id, str(self._folder), int(parts["expiry"]))

    def close_session(self, session_id: str) -> None:
        if not _ID.fullmatch(session_id or ""):
            raise ValueError("that is not a valid session id")
        shutil.rmtree(self._folder / session_id, ignore_errors=True)


def rank_of_session(request: Request) -> int | None:
    """The rank of the request's session, or None if it has no session. Raises ApiError."""
    if not (session_id := request.headers.get(HEADER)):
        return None
    try:
        session = _store().get_session(session_id)
    except ValueError as error:
        raise bad_field(HEADER, str(error), "session_not_found") from None
    return int(session_id.partition("-")[0]) if session else None


async def open_or_close(request: Request, content: dict[str, Any]) -> Response:
    """Answers a body that has a `requestType`. Raises ApiError."""
    if extra := sorted(content.keys() - {"requestType"}):
        raise bad_field(extra[0][:200], "cannot go with requestType; send it in a request of its own")
    store = _store()
    if content["requestType"] == _NEW:
        if store.sweep().total() >= MAX_SESSIONS:
            raise ApiError(429, f"{MAX_SESSIONS} sessions are open; close some, or let them expire sooner")
        handler = session_handlers.create_session
    elif content["requestType"] == "CLOSE":
        if rank_of_session(request) is None:
            raise ApiError(424, f"{HEADER}: is needed to name the session to close", HEADER)
        handler = session_handlers.close_session
    else:
        raise bad_field("requestType", f"must be {_NEW} or CLOSE")
    response: Response = await handler(request)
    return response


def _store() -> SessionStore:
    store: SessionStore | None = session_store.get_session_manager()
    if store is None:
        raise ApiError(400, "stateful sessions are off; set SAGEMAKER_ENABLE_STATEFUL_SESSIONS=true")
    return store

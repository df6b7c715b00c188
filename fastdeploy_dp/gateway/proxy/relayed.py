"""The response to a request of the Responses or Messages API that the engine answers itself."""

import re
from collections.abc import Callable

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.protocols.typed_events import messages_error, responses_error, typed_event
from fastdeploy_dp.gateway.proxy.job import ProxyJob, ProxyListener
from fastdeploy_dp.gateway.proxy.response import ProxyResponse
from fastdeploy_dp.ipc.openai_wire import MESSAGES
from fastdeploy_dp.ipc.proxy import FullResponse

MAX_OWNERS = 16384
_RESPONSE_ID = re.compile(rb'"id": ?"(resp_[\w-]{1,128})"')
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class ResponseOwners:
    """The rank whose engine has each recent response. For any other response, the ranks are asked in turn."""

    def __init__(self) -> None:
        self._ranks: dict[str, int] = {}

    def note(self, response_id: str, rank: int) -> None:
        self._ranks[response_id] = rank
        if len(self._ranks) > MAX_OWNERS:
            del self._ranks[next(iter(self._ranks))]

    def rank_of(self, response_id: object) -> int | None:
        return self._ranks.get(response_id) if isinstance(response_id, str) else None


class RelayedResponse(ProxyResponse):
    def __init__(
        self, request: ModelRequest, make_job: Callable[[ProxyListener], ProxyJob], owners: ResponseOwners
    ) -> None:
        super().__init__(request, make_job)
        self._owners = owners
        self._is_messages = request.route.path == MESSAGES
        self._latest_events = b""

    def on_events(self, data: bytes) -> None:
        if not self._latest_events:
            self._note_owner(data)
        self._latest_events = data or self._latest_events
        self._send_events(data)

    def on_full_response(self, response: FullResponse) -> None:
        super().on_full_response(response)
        if response.status == 200:
            self._note_owner(response.body)

    def _note_owner(self, answer: bytes) -> None:
        found = not self._is_messages and _RESPONSE_ID.search(answer)
        if found and self._job and self._job.rank is not None:
            self._owners.note(found[1].decode(), self._job.rank)
            if self._request.on_response_id:
                self._request.on_response_id(found[1].decode())

    def _error_events(self, error: ApiError) -> bytes:
        if self._is_messages:
            return typed_event(messages_error(error))
        latest = max(map(int, _SEQUENCE_NUMBER.findall(self._latest_events)), default=-1)
        return typed_event(responses_error(error, latest + 1))

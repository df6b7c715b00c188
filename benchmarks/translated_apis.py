"""Lets the benchmarks' chat client ask for, and count, the streams of the Responses and Messages APIs."""

import json

from fastdeploy_dp.client.streams import BrokenStream, StreamRecord
from fastdeploy_dp.ipc.openai_wire import Usage
from fastdeploy_dp.ipc.sse import event_data


def _responses_body(chat):
    names = {"messages": "input", "max_tokens": "max_output_tokens"}
    return {names.get(name, name): value for name, value in chat.items()}


# Each turns the body of a plain chat request into one of that API.
TRANSLATED_APIS = {"responses": _responses_body, "messages": dict}
_ENDINGS = (b"event: response.completed", b"event: response.incomplete", b"event: message_delta")


class TypedEventRecord(StreamRecord):
    """Notes only when tokens arrive, and the final count."""

    def _read_event(self, raw_event, now):
        name = raw_event.partition(b"\n")[0]
        if name.endswith((b".delta", b"block_delta")) and b"signature_delta" not in raw_event:
            self.arrivals.append(now)
        elif name in _ENDINGS:
            event = json.loads(event_data(raw_event))
            self.usage = Usage(completion_tokens=event.get("response", event)["usage"]["output_tokens"])

    def check_complete(self):
        if not self.usage:
            raise BrokenStream("the stream ended without its usage")

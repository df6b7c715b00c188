"""Requests that load or unload a LoRA adapter. One rank's engine judges each; then all ranks are told."""

import time

from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.ipc.control import SetAdapter
from fastdeploy_dp.ipc.messages import AdapterCall
from fastdeploy_dp.ipc.openai_wire import LOAD_ADAPTER, UNLOAD_ADAPTER

MAX_ADAPTERS = 1024
MAX_ADAPTER_CALL_BYTES = 8 << 10


def adapter_change(gateway: Gateway, model: int, request: ModelRequest, body: bytes) -> SetAdapter | None:
    """What to publish if the engine accepts this request. None for any other route. Raises ApiError."""
    path, fields = request.route.path, request.fields
    if path not in (LOAD_ADAPTER, UNLOAD_ADAPTER):
        return None
    name, loaded = fields.get("lora_name"), gateway.membership.adapters.calls
    if not name or not isinstance(name, str):
        raise bad_field("lora_name", "expected the adapter's name")
    owner = loaded[name].owner if name in loaded else None
    # Once its owner's keys are revoked, anyone may remove it.
    if owner != request.record.key and owner in gateway.credentials.key_names.values():
        message = f"lora_name: {name!r:.200} was loaded under another key name; only that one can change it"
        raise ApiError(403, message, "lora_name")
    if path == UNLOAD_ADAPTER:
        if name not in loaded:
            raise ApiError(404, f"lora_name: {name!r:.200} was not loaded through this endpoint", "lora_name")
        return SetAdapter(name, None)
    if name in gateway.names and not (name in loaded and fields.get("load_inplace")):
        raise bad_field("lora_name", f"{name!r:.200} is in use; choose another, or unload it first")
    if len(body) > MAX_ADAPTER_CALL_BYTES or len(loaded) >= MAX_ADAPTERS:
        limits = f"{MAX_ADAPTERS} adapters, each loaded by at most {MAX_ADAPTER_CALL_BYTES} bytes"
        raise ApiError(400, f"a deployment holds at most {limits}; unload some, or send less")
    return SetAdapter(name, AdapterCall(path, body.decode(), time.time_ns(), model, request.record.key))

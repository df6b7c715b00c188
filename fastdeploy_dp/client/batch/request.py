"""Parses one request as users write it, and encodes the HTTP body that is sent for it, with its image.

Pillow is needed only if an image has to be converted.
"""

import base64
import io
import math
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_dp.config import values
from fastdeploy_dp.ipc.openai_wire import CHAT, with_version

MAX_IMAGE_BYTES = 64 << 20
URL_PREFIXES = ("data:", "http://", "https://")
# The formats that every engine reads. Any other format is converted to PNG.
_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
# Several requests may share one PIL image, and Pillow's lazy loading is not thread-safe.
_loading = threading.Lock()
_ROUTE = re.compile(r"(/[\w-]+)+", re.ASCII)


@dataclass(frozen=True)
class BatchRequest:
    route: str
    body: dict[str, Any]
    image: object = None
    timeout: float | None = None

    def without_model(self) -> "BatchRequest":
        return replace(self, body={name: value for name, value in self.body.items() if name != "model"})

    def encode(self, defaults: Mapping[str, Any]) -> bytes:
        """The JSON body, with `defaults` for missing fields. Blocks to read the image. Raises ValueError."""
        body = {name: value for name, value in {**defaults, **self.body}.items() if value is not None}
        if "max_completion_tokens" in self.body and "max_tokens" not in self.body:
            body.pop("max_tokens", None)
        # Never stream: an output row holds one complete response.
        body.pop("stream", None)
        body.pop("stream_options", None)
        if self.image is not None:
            body["messages"] = _with_image(body["messages"], image_url(self.image))
        return as_json(body)


def as_json(value: object) -> bytes:
    """Raises ValueError."""
    try:
        return msgspec.json.encode(value, enc_hook=_as_builtin)
    except (TypeError, RecursionError, UnicodeError) as error:
        raise ValueError(f"the request cannot be written as JSON: {error}") from None


def normalize_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Trims and lowercases the names, and drops values that are None or NaN (a data frame's empty cell)."""
    return {
        str(name).strip().lower(): value
        for name, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def read_request(fields: Mapping[str, Any]) -> BatchRequest:
    """Parses normalized fields, in OpenAI's batch format or in the plain format of docs/batch.md.

    Raises ValueError with the name of the bad field.
    """
    rest = dict(fields)
    rest.pop("custom_id", None)
    if str(rest.pop("method", "POST")).strip().upper() != "POST":
        raise ValueError("method: expected POST")
    route = with_version("/" + str(rest.pop("url", CHAT)).strip().strip("/"))
    if not _ROUTE.fullmatch(route):
        raise ValueError(f"url: expected a route like {CHAT}; the server's address does not go here")
    image = rest.pop("image", None)
    timeout = _timeout(rest.pop("timeout", rest.pop("request_timeout", None)))
    extra = _pop_object(rest, "extra_body")
    body = (_pop_object(rest, "body") if "body" in rest else rest) | extra
    if route == CHAT and image is not None and not body.keys() & {"prompt", "messages"}:
        body["messages"] = [{"role": "user", "content": []}]  # the image alone
    elif route == CHAT:
        body["messages"] = _messages(body.pop("prompt", None), body.get("messages"))
    if image is not None and not (route == CHAT and any(map(_is_user_message, body["messages"]))):
        raise ValueError("image: it needs a chat request with a prompt or a user message")
    return BatchRequest(route, body, image, timeout)


def _timeout(value: object) -> float | None:
    try:
        return None if value is None else values.seconds(value)
    except ValueError as error:
        raise ValueError(f"timeout: {error}") from None


def _pop_object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    section = fields.pop(name, {})
    if not isinstance(section, Mapping):
        raise ValueError(f"{name}: expected an object")
    return {key: value for key, value in section.items() if value is not None}


def _messages(prompt: object, messages: object) -> list[Any]:
    if (prompt is None) == (messages is None):
        raise ValueError("expected either prompt or messages" + ("" if prompt is None else ", not both"))
    if prompt is not None:
        if not isinstance(prompt, str):
            raise ValueError("prompt: expected text")
        return [{"role": "user", "content": prompt}]
    if not (isinstance(messages, (list, tuple)) and messages and all(isinstance(m, dict) for m in messages)):
        raise ValueError("messages: expected a list of objects, each with role and content")
    return list(messages)


def _is_user_message(message: dict[str, Any]) -> bool:
    return message.get("role") == "user" and isinstance(message.get("content"), (str, list))


def _with_image(messages: list[Any], url: str) -> list[Any]:
    """Inserts the image before the text of the last user message, where OCR models expect it."""
    last = max(index for index, message in enumerate(messages) if _is_user_message(message))
    content = messages[last]["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    changed = {**messages[last], "content": [{"type": "image_url", "image_url": {"url": url}}, *parts]}
    return [*messages[:last], changed, *messages[last + 1 :]]


def _as_builtin(value: Any) -> Any:
    """Encodes an earlier `Answer`, and numpy scalars and arrays, which is what a data frame holds."""
    if isinstance(value, str):
        return str(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def image_url(image: object) -> str:
    """Accepts a PIL image, a path, bytes or a URL. Raises ValueError."""
    if isinstance(image, str) and image.startswith(URL_PREFIXES):
        return image
    if isinstance(image, (str, PathLike)):
        image = read_image(Path(image))
    if isinstance(image, (bytes, bytearray, memoryview)):
        data = bytes(image)
        for kind, signature in _SIGNATURES.items():
            if re.match(signature, data):
                return _data_url(kind, data)
        return _data_url("png", _convert_to_png(data))
    if hasattr(image, "getbands"):
        return _data_url("png", _as_png(image))
    raise ValueError(f"image: expected a PIL image, a path or bytes, got {type(image).__name__}")


def read_image(path: Path) -> bytes:
    """Raises ValueError if the file is missing, unreadable or too large."""
    try:
        if not path.is_file():
            raise ValueError(f"image: {str(path)!r:.200} is not a file; check the path")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ValueError(f"image: the file is over {MAX_IMAGE_BYTES >> 20} MiB; scale it down")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"image: cannot read {str(path)!r:.200}: {error.strerror}") from None


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _convert_to_png(data: bytes) -> bytes:
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("image: not PNG, JPEG, GIF or WebP; for other formats, pip install pillow") from None
    try:
        image = Image.open(io.BytesIO(data))
        pages = getattr(image, "n_frames", 1)
    except Image.DecompressionBombError:
        raise ValueError("image: it has too many pixels; scale it down") from None
    except (OSError, SyntaxError, TypeError):  # Pillow raises the last two for a damaged TIFF
        raise ValueError("image: it is damaged, or is not an image; save it as PNG or JPEG") from None
    if pages > 1:
        raise ValueError(f"image: it has {pages} pages; save each as a file of its own")
    return _as_png(image)


def _as_png(image: Any) -> bytes:
    try:
        with _loading:
            image = image.copy()
        if image.mode.startswith("I;16"):
            # Scale 16-bit values down first. A plain conversion clips them at 255, which turns a scan white.
            image = image.convert("I").point(lambda value: value / 256).convert("L")
        if image.mode not in _PNG_MODES:
            image = image.convert("RGB")
        image.save(saved := io.BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise ValueError(f"image: cannot be read: {error}") from None
    return saved.getvalue()

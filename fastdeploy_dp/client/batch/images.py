"""Turns an image into a URL for a chat request. Pillow is needed only if the image has to be converted."""

import base64
import io
import re
import threading
from os import PathLike
from pathlib import Path
from typing import Any

MAX_IMAGE_BYTES = 64 << 20
URL_PREFIXES = ("data:", "http://", "https://")
# The formats that every engine reads. Any other format is converted to PNG.
_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
# Several requests may share one PIL image, and Pillow's lazy loading is not thread-safe.
_loading = threading.Lock()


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

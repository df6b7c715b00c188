"""Routes that are written without /v1, as in Azure's batch files or by a client whose base URL lacks it."""

import re

# /rerank and /score are not here, because they are routes of their own.
_LACKS_VERSION = re.compile(r"/(audio|chat|completions|embeddings|messages|models|responses)(/|$)")


def lacks_version(path: str) -> bool:
    return bool(_LACKS_VERSION.match(path))


def with_version(path: str) -> str:
    """Turns /chat/completions into /v1/chat/completions, and leaves /tokenize as it is."""
    return f"/v1{path}" if lacks_version(path) else path

"""Picks the route for an /invocations request, from the body's fields and the model's tasks."""

from collections.abc import Set
from dataclasses import dataclass

from fastdeploy_dp.gateway.api_error import ApiError, bad_field


@dataclass(frozen=True)
class _RequestKind:
    name: str
    task: str
    route: str
    shapes: tuple[tuple[str, ...], ...]  # a body is of this kind if it has all fields of any one shape

    def __str__(self) -> str:
        return f"{self.name} ({' or '.join(' and '.join(shape) for shape in self.shapes)})"


_PAIRS = (("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2"))
_KINDS = (
    _RequestKind("chat", "generate", "/v1/chat/completions", (("messages",),)),
    _RequestKind("completion", "generate", "/v1/completions", (("prompt",), ("prompt_embeds",))),
    _RequestKind("embedding", "embed", "/v1/embeddings", (("input",), ("messages",))),
    _RequestKind("classify", "classify", "/classify", (("input",), ("messages",))),
    _RequestKind("rerank", "rerank", "/v1/rerank", (("query", "documents"),)),
    _RequestKind("score", "score", "/v1/score", _PAIRS),
    _RequestKind("pooling", "pool", "/pooling", (("input",), ("messages",))),
)


def route_for(fields: Set[str], tasks: Set[str]) -> str:
    """Looks only at field names, and leaves checking the values to the route. Raises ApiError."""
    offered = [kind for kind in _KINDS if kind.task in tasks]
    for kind in offered:
        if any(fields >= set(shape) for shape in kind.shapes):
            return kind.route
    accepted = f"this model accepts {', '.join(map(str, offered))}"
    for kind in offered:
        for shape in kind.shapes:
            if fields & set(shape):
                missing = next(field for field in shape if field not in fields)
                raise bad_field(missing, f"is missing from this {kind.name} request; {accepted}")
    raise ApiError(400, f"the body matches no supported kind of request; {accepted}")

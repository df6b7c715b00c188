"""Checks an engine's calls of strict tools against their schemas.

Whether an engine enforces `strict` depends on the model's tool parser. About half of vLLM's do not.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from fastdeploy_dp.external.engines.base import Json

MAX_STEPS = 100_000  # a client's schema can make the work exponential, and other streams wait meanwhile


class BrokenCall(Exception):
    """Its text quotes nothing of the arguments."""


def strict_schemas(chat: Json) -> dict[str, Json]:
    """By the tool's name."""
    schemas = {}
    for tool in tools if isinstance(tools := chat.get("tools"), list) else ():
        match tool:
            case {"function": {"strict": True, "name": str(name), "parameters": dict(schema)}}:
                schemas[name] = schema
    return schemas


def check_calls(schemas: dict[str, Json], calls: Iterable[tuple[str, str]]) -> None:
    """Takes each call's name and arguments. Raises BrokenCall."""
    for name, arguments in calls:
        if name in schemas and (problem := _problem(schemas[name], arguments)):
            raise BrokenCall(f"the model's call of the strict tool {name!r:.200} {problem}; send it again")


def _problem(schema: Json, arguments: str) -> str | None:
    # Late, because it is slow to import and most deployments never need it.
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    def bounded(check: Callable[..., Any]) -> Callable[..., Any]:
        def step(*given: Any) -> Any:
            if next(steps) > MAX_STEPS:
                raise RecursionError
            return check(*given)

        return step

    def pattern(validator: Any, regex: str, value: Any, schema: Json) -> Iterator[Exception]:
        """Python's own regular expressions can take exponential time."""
        with suppress(SchemaError):
            matcher = SchemaValidator(core_schema.str_schema(pattern=regex))
            if isinstance(value, str) and not matcher.isinstance_python(value):
                yield jsonschema.ValidationError("no match")

    steps, usual = count(), jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    keywords = {name: bounded(check) for name, check in {**usual.VALIDATORS, "pattern": pattern}.items()}
    validator = jsonschema.validators.extend(usual, keywords)  # type: ignore[no-untyped-call]
    try:
        value = json.loads(arguments or "{}")
        # The empty registry keeps it from fetching a $ref.
        error = next(validator(_for_checking(schema), registry=Registry()).iter_errors(value), None)
    except json.JSONDecodeError:
        return "is not JSON"
    except (RecursionError, Unresolvable, TypeError, AttributeError):  # the last two for an invalid schema
        return "cannot be checked against so complex a schema"
    return f"breaks `{error.validator}` in its schema" if error else None


def _for_checking(schema: Any) -> Any:
    """Without `$schema`, which would switch to an unbounded validator, and what matches names by `re`."""
    if isinstance(schema, list):
        return list(map(_for_checking, schema))
    if not isinstance(schema, dict):
        return schema
    left_out = {"$schema"} if isinstance(schema.get("$schema"), str) else set()
    if "patternProperties" in schema:
        left_out |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {name: _for_checking(part) for name, part in schema.items() if name not in left_out}

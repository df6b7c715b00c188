"""Describes the public surface as lines of text, so that one release can be compared with a later one.

A release's lines are kept in a file named after its commit. To record the checkout that you are in:

    .venv/bin/python -m tests.releases.surface > tests/releases/COMMIT.txt
"""

import dataclasses
import inspect
import json
import tempfile
import typing
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import fastdeploy_dp
from fastdeploy_dp.cli.main import COMMANDS, main
from fastdeploy_dp.cli.parser import Parser
from fastdeploy_dp.ipc import messages
from harness.deployment import Deployment
from harness.tiny_models import write_tiny_model
from tests.external.doubles import vllm_program


def python_lines():
    for name in fastdeploy_dp.__all__:
        export = getattr(fastdeploy_dp, name)
        yield f"export {name}"
        if inspect.isfunction(export):
            yield from _parameters(name, export)
            continue
        yield from (f"export {name} is a {base.__name__}" for base in export.__mro__[1:-1])
        for attribute, value in vars(export).items():
            if not attribute.startswith("_") or attribute in ("__init__", "__enter__", "__aenter__"):
                yield f"export {name}.{attribute}"
                if inspect.isfunction(value) and not dataclasses.is_dataclass(export):
                    yield from _parameters(f"{name}.{attribute}", value)
    # New settings go last in `Config`, so that positional arguments keep their meaning.
    for position, setting in enumerate(dataclasses.fields(fastdeploy_dp.Config)):
        yield f"setting {position} {setting.name} = {getattr(fastdeploy_dp.Config(), setting.name)!r}"


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_position = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        place = position if by_position else parameter.kind.description
        default = "required" if parameter.default is parameter.empty else _shown(parameter.default)
        yield f"argument {name} {place} {parameter.name} {default}"


def _shown(value):
    return "a function" if callable(value) else repr(value)


def message_lines():
    for name, value in vars(messages).items():
        if isinstance(value, type) and issubclass(value, msgspec.Struct):
            config = value.__struct_config__
            yield f"message {name} tag {config.tag} as {'array' if config.array_like else 'map'}"
            for position, field in enumerate(msgspec.structs.fields(value)):
                default = field.default_factory() if callable(field.default_factory) else field.default
                shown = "required" if field.required else repr(default)
                yield f"message {name} {position} {field.encode_name} {shown}"
        elif name in ("ToRank", "FromRank"):
            yield from (f"message {name} has {kind.__struct_config__.tag}" for kind in typing.get_args(value))
        elif name.startswith(("encode", "decode_")) or name == "FinishReason":
            yield f"message module has {name}"


def flag_lines():
    class Parsed(Exception):
        pass

    for command in COMMANDS:
        with (
            mock.patch.object(Parser, "parse_known_args", autospec=True, side_effect=Parsed) as read,
            mock.patch("fastdeploy_dp.cli.platforms.fork_init_if_pid_one"),
            suppress(Parsed),
        ):
            main([command])
        parser = read.call_args.args[0]
        flags = {flag for action in parser._actions for flag in action.option_strings}
        yield from (f"flag {command} {flag}" for flag in flags)


def served_lines(engine, deployment):
    """Of a running deployment. `engine` is `built-in` or `external`."""
    deployment.complete(max_tokens=2).raise_for_status()
    for path, methods in deployment.get("/openapi.json").json()["paths"].items():
        yield from (f"{engine} route {method.upper()} {path}" for method in methods)
    for path in ("/", "/docs", "/v1/embeddings", "/v1/responses", "/v1/messages", "/v1/rerank", "/tokenize"):
        if deployment.get(path).status_code != 404:  # the document leaves some routes out
            yield f"{engine} has {path}"
    yield from _fields(f"{engine} /status ", deployment.get("/status").json())
    yield from _fields(f"{engine} /v1/models ", deployment.get("/v1/models").json())
    yield from _fields(f"{engine} status --json ", json.loads(deployment.command("status", "--json").stdout))
    for family in text_string_to_metric_families(deployment.get("/metrics").text):
        for sample in family.samples:
            yield f"{engine} metric {sample.name} {family.type}"
            yield from (f"{engine} metric {sample.name} label {label}" for label in sample.labels)


def _fields(path, value):
    if isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from _fields(f"{path}.{name}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)


def engine_flags(engine, folder):
    return ["--dp", 1, *(["--engine", "vllm", "--engine-bin", vllm_program(folder)] * (engine == "external"))]


if __name__ == "__main__":
    lines = {*python_lines(), *message_lines(), *flag_lines()}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as resources:
        model = write_tiny_model(Path(scratch, "tiny"))
        for kind in ("built-in", "external"):
            running = Deployment(Path(scratch, kind), model, *engine_flags(kind, scratch))
            resources.callback(running.close)
            lines.update(served_lines(kind, running.wait_ready()))
    print(*sorted(lines), sep="\n")

"""Reads a YAML config, ours or FastDeploy's, into parsed settings."""

import re
from pathlib import Path
from typing import Any

import yaml

from fastdeploy_dp.config.keys import canonical, misspelt
from fastdeploy_dp.config.settings import SETTINGS, parse_setting
from fastdeploy_dp.errors import ConfigError, Problems

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000
_NULL = "tag:yaml.org,2002:null"


def read_settings(path: Path, problems: Problems) -> dict[str, Any]:
    """Keys that are not ours are gathered under `engine_options`.

    A bad line is left out, and added to `problems`. Raises ConfigError if the file cannot be read at all.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"--config: cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES >> 10} KiB; is it really a config file?")
    try:
        return _settings(yaml.SafeLoader(data), path, problems)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the source line and alias names, and either may contain a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = re.sub(r"(?<=alias) '.*'", "", ", ".join(filter(None, [error.context, error.problem])))
        if "\u00a0".encode() in data:
            cause += "; the file holds no-break spaces, so replace those with plain ones"
        raise ConfigError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise _too_complex(path) from None


def _settings(loader: yaml.SafeLoader, path: Path, problems: Problems) -> dict[str, Any]:
    root = loader.get_single_node()
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `key: value`")
    _check_size(root, path)
    return _section(loader, root, path, problems)


def _section(
    loader: yaml.SafeLoader, section: yaml.MappingNode, path: Path, problems: Problems
) -> dict[str, Any]:
    """The settings of the whole file, or of one entry in `models`."""
    settings: dict[str, Any] = {}
    options: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in section.value:
        name, line = canonical(str(key.value)), key.start_mark.line + 1
        where = f"{path}, line {line}"
        with problems.collect():
            if not isinstance(key, yaml.ScalarNode) or name == "<<":
                raise ConfigError(f"{where}: a key must be a plain name; write each setting out")
            if name in lines:
                raise ConfigError(f"{where}: {name} is also set on line {lines[name]}; keep one")
            lines[name] = line
            if node.tag == _NULL:
                continue
            if name == "engine_options":
                options |= parse_setting(name, _typed(loader, node, where), f"{where}: {name}")
            elif name == "models" and isinstance(node, yaml.SequenceNode):
                entries = [
                    _section(loader, n, path, problems) if isinstance(n, yaml.MappingNode) else n
                    for n in node.value
                ]
                settings[name] = parse_setting(name, entries, f"{where}: {name}")
            elif name == "quantization" and str(node.value).strip().lower() != "int8":
                options[name] = _typed(
                    loader, node, where
                )  # an engine's own method, as in FastDeploy's files
            elif name == "pp" and key.value.strip().lower() != "pp":
                # The engine's own key. It becomes `pp` only with an engine that has stages.
                options["pipeline_parallel_size"] = _typed(loader, node, where)
            elif name in SETTINGS:
                settings[name] = parse_setting(name, _as_written(node), f"{where}: {name}")
            elif meant := misspelt(name):
                raise ConfigError(
                    f"{where}: unknown key {key.value!r}; did you mean {meant}? "
                    "If your engine knows it as written, put it under engine_options"
                )
            else:
                options[name] = _typed(loader, node, where)
    return {**settings, "engine_options": options}


def _typed(loader: yaml.SafeLoader, node: yaml.Node, where: str) -> object:
    """The value with YAML's own types, as an external engine would read it from the same file."""
    try:
        return loader.construct_object(node, deep=True)
    except (ValueError, KeyError, AttributeError):  # PyYAML raises these for an invalid date or tag
        raise ConfigError(
            f"{where}: not a valid date or tagged value; put it in quotes if it is text"
        ) from None


def _as_written(node: yaml.Node) -> object:
    """The value with scalars left as text. YAML's types would read the API key 0123 as 83, or 1.10 as 1.1."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _as_written(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item) for item in node.value]
    return node.value


def _check_size(root: yaml.Node, path: Path) -> None:
    """Counts values with aliases expanded, because a few lines of aliases can expand to billions."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, yaml.MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        if not pending:
            return
    raise _too_complex(path)


def _too_complex(path: Path) -> ConfigError:
    return ConfigError(f"{path} nests over {MAX_DEPTH} levels or holds over {MAX_VALUES} values; simplify it")

"""Reads each source of settings as a list of `Given` values, and merges those.

From lowest priority to highest, the sources are: a platform's defaults, the YAML file, the variables of
vLLM's containers such as MODEL_NAME, a platform's own variables, FD_DP_ variables, and flags.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from fastdeploy_dp.config import values
from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS
from fastdeploy_dp.config.keys import canonical, misspelt, nearest
from fastdeploy_dp.config.settings import (
    ADDS_UP,
    ALIASES,
    ROLE,
    SETTINGS,
    Config,
    Given,
    flag,
    has_trait,
    model_configs,
)
from fastdeploy_dp.errors import ConfigError, Problems

PREFIX = "FD_DP_"
# These FD_DP_ variables are options of a command, not fields of Config.
_COMMAND_VARIABLES = ("config", "dry_run", "json", "url", "from_env")
# Maps a container's variable to our setting. Of two variables for the same setting, the later one wins.
_CONTAINER_SETTINGS = {
    "MODEL_ID": "model",
    "MODEL_NAME": "model",
    "SERVED_MODEL_NAME": "served_model_name",
    "HOST": "host",
    "VLLM_PORT": "port",
    "PORT": "port",
    "TENSOR_PARALLEL_SIZE": "tp",
    "MAX_MODEL_LEN": "max_model_len",
    "MAX_NUM_SEQS": "max_num_seqs",
    "QUANTIZATION": "quantization",
    "VLLM_API_KEY": "api_key",
    "STARTUP_TIMEOUT_S": "startup_timeout",
    "EXTRA_VLLM_ARGS": "engine_args",
}
# Each of these is passed to the engine as the flag of the same name: DTYPE becomes --dtype.
_CONTAINER_OPTIONS: dict[str, Callable[[object], object]] = {
    "DTYPE": values.text,
    "GPU_MEMORY_UTILIZATION": values.text,
    "MM_PROCESSOR_CACHE_GB": values.text,
    "TOOL_CALL_PARSER": values.text,
    "LOGITS_PROCESSORS": lambda value: str(value).replace(",", " ").split(),
    "ENABLE_PREFIX_CACHING": values.switch,
    "TRUST_REMOTE_CODE": values.switch,
    "ENABLE_AUTO_TOOL_CHOICE": values.switch,
}
# Kubernetes sets look-alikes, its service links: a Service named `vllm` gives VLLM_PORT=tcp://10.0.0.1:8000,
# and one named `fd-dp` gives FD_DP_PORT. Those say where that Service is, and are not settings.
_LINK = re.compile(r"(?P<service>\w+)_PORT=(tcp|udp|sctp)://")
_COMPANION = re.compile(r"(?P<service>\w+?)_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")

# Limits of the YAML file.
MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Presets:
    """Parsed settings that a platform, such as RunPod or SageMaker, supplies."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # every other source overrides these
    given: Mapping[str, Any] = field(default_factory=dict)  # only FD_DP_ variables and flags override these


@dataclass(frozen=True)
class Sources:
    """Where a deployment's settings come from. A launcher keeps this, so that it can read the file again."""

    file: str | None = None
    defaults: tuple[Given, ...] = field(default=(), repr=False)  # the file overrides these
    overrides: tuple[Given, ...] = field(default=(), repr=False)  # these override the file
    is_engine_line: bool = False  # whether the model was a positional argument, as in `vllm serve MODEL`

    def merged_with(self, from_file: Iterable[Given], problems: Problems) -> dict[str, Any]:
        settings = merge([*self.defaults, *from_file, *self.overrides], problems)
        return {"head_timeout": 0.0, **settings} if settings.get("serve_api") else settings

    def masking(self, name: str) -> str | None:
        """The flag or variable that keeps the file's value of this setting from having any effect."""
        return (
            None
            if has_trait(name, ADDS_UP)
            else {each.name: each.origin for each in self.overrides}.get(name)
        )


@dataclass(frozen=True)
class LoadedConfig:
    """The result of one reading of the sources."""

    sources: Sources
    cfg: Config
    given: frozenset[str] = frozenset()  # the settings that any source has
    masked: dict[str, str] = field(default_factory=dict, repr=False)  # the file's values that have no effect


def merge(given: Iterable[Given], problems: Problems) -> dict[str, Any]:
    """A value overrides those before it. A bad one is left out, and added to `problems`."""
    settings: dict[str, Any] = {}
    for each in given:
        with problems.collect():
            value, earlier = each.parsed(), settings.get(each.name)
            if earlier and has_trait(each.name, ROLE):
                # A flag or variable sets only the number of ranks. Keep the rest of the file's section.
                value = replace(earlier, dp=value.dp)
            elif earlier and has_trait(each.name, ADDS_UP):
                value = earlier | value if isinstance(value, dict) else earlier + value
            settings[each.name] = value
    return settings


def gather_sources(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    problems: Problems,
    file: str | None = None,
    *,
    from_env: bool = False,
    presets: Presets | None = None,
) -> Sources:
    """A container's variables count only with `from_env`."""
    presets, environ = presets or Presets(), _without_service_links(environ)
    overrides = (
        *(_from_container(environ, problems) if from_env else ()),
        *(Given(name, value, "a variable of the platform") for name, value in presets.given.items()),
        *_from_variables(environ, problems),
        *(Given(name, value, flag(name)) for name, value in flags.items()),
    )
    return Sources(file, tuple(Given(*item, "the platform") for item in presets.defaults.items()), overrides)


def load_config(
    flags: Mapping[str, Any], environ: Mapping[str, str], file: str | None = None, **options: Any
) -> Config:
    """Takes the options of `gather_sources`. Raises ConfigError, which names the origin of each bad value.

    The engine's own options stay as they were given. See `external/settings.py` for the step that reads them.
    """
    problems = Problems()
    sources = gather_sources(flags, environ, problems, file, **options)
    settings = sources.merged_with(read_file(file, problems), problems)
    problems.raise_any()
    return Config(**settings)


# Environment variables.


def _from_variables(environ: Mapping[str, str], problems: Problems) -> Iterator[Given]:
    for variable, name in {
        "FD_ENABLE_MULTI_API_SERVER": "multi_api_server",
        **_our_variables(environ),
    }.items():
        if name not in SETTINGS:
            # Other misspelt variables get only a warning. These would leave the API open or unencrypted.
            if (meant := misspelt(name) or "").startswith(("api_key", "ssl_")):
                problems.add(f"{variable} is not a setting; did you mean {PREFIX}{meant.upper()}?")
        elif environ.get(variable, "").strip():
            yield Given(name, environ[variable], variable)


def _our_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each FD_DP_ variable that is set to the name of the setting that it stands for."""
    return {key: canonical(key.removeprefix(PREFIX)) for key in sorted(environ) if key.startswith(PREFIX)}


def _from_container(environ: Mapping[str, str], problems: Problems) -> Iterator[Given]:
    for variable, name in _CONTAINER_SETTINGS.items():
        value = environ.get(variable, "").strip()
        if not value or (name, value.lower()) == ("quantization", "none"):  # a drop-down menu's "off" entry
            continue
        yield Given(name, value, variable)
        if name == "api_key":  # a vLLM in this container, to which we may attach, has read the key too
            yield Given("engine_api_key", value, variable)
    for variable, parse in _CONTAINER_OPTIONS.items():
        with problems.collect():
            if (option := values.read_variable(environ, variable, parse)) is not None:
                yield Given("engine_options", {variable.lower(): option}, variable)


def _service_links(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables of the form NAME_PORT=tcp://HOST:PORT."""
    return sorted(name for name, value in environ.items() if _LINK.match(f"{name}={value}"))


def _without_service_links(environ: Mapping[str, str]) -> dict[str, str]:
    """Leaves out each link, and the variables that come with it, such as NAME_SERVICE_HOST."""
    links = _service_links(environ)

    def is_from_kubernetes(name: str) -> bool:
        companion = _COMPANION.fullmatch(name)
        return (f"{companion['service']}_PORT" if companion else name) in links

    return {name: value for name, value in environ.items() if not is_from_kubernetes(name)}


# The YAML file, ours or an engine's.


def read_file(file: str | None, problems: Problems) -> list[Given]:
    """Keys that are not ours become `engine_options`. A bad line is left out, and added to `problems`."""
    with problems.collect():
        return _read_yaml(Path(file).expanduser(), problems) if file else []
    return []


def _read_yaml(path: Path, problems: Problems) -> list[Given]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"--config: cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES >> 10} KiB; is it really a config file?")
    try:
        loader = yaml.SafeLoader(data)
        if (root := loader.get_single_node()) is None or root.tag == _NULL:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} must hold lines of the form `key: value`")
        _check_size(root, path)
        return list(_section(loader, root, path, problems))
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


def _section(
    loader: yaml.SafeLoader, section: yaml.MappingNode, path: Path, problems: Problems
) -> Iterator[Given]:
    """The whole file, or one entry in `models`."""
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
                value = _typed(loader, node, where)
            elif name == "models" and isinstance(node, yaml.SequenceNode):
                value = [
                    merge(_section(loader, n, path, problems), problems)
                    if isinstance(n, yaml.MappingNode)
                    else n
                    for n in node.value
                ]
            elif option := _engine_option(key.value, node, where):
                name, value = "engine_options", {option: _typed(loader, node, where)}
            else:
                value = _as_written(node)
            yield Given(name, value, f"{where}: {name}")


def _engine_option(key: str, node: yaml.Node, where: str) -> str | None:
    """The name of the engine's option that this line sets, or None if it sets one of our settings."""
    name = canonical(key)
    if name == "quantization" and str(node.value).strip().lower() != "int8":
        return name  # an engine's own method, as in FastDeploy's files
    if name == "pp" and key.strip().lower() != "pp":
        return "pipeline_parallel_size"  # it becomes `pp` only with an engine that has stages
    if name in SETTINGS:
        return None
    if meant := misspelt(name):
        raise ConfigError(
            f"{where}: unknown key {key!r}; did you mean {meant}? "
            "If your engine knows it as written, put it under engine_options"
        )
    return name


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


# Warnings.


def unused_settings(cfg: Config, environ: Mapping[str, str]) -> list[str]:
    """Warnings about settings and variables that the user gave but that have no effect."""
    known = (*SETTINGS, *ALIASES, *_COMMAND_VARIABLES)
    warnings = [
        f"{variable} is not a setting; did you mean {PREFIX}{meant.upper()}?"
        for variable, name in _our_variables(_without_service_links(environ)).items()
        if name not in known and (meant := nearest(name, known))
    ]
    warnings += [
        f"{variable} is ignored, because it is a Kubernetes service link and not a port number; "
        "`enableServiceLinks: false` in the pod's spec turns these off"
        for variable in _service_links(environ)
        if variable == "VLLM_PORT" or _our_variables(environ).get(variable) in known
    ]
    if cfg.models and (cfg.model != SETTINGS["model"].default or cfg.served_model_name):
        warnings.append("with a `models` list, a model or a name that is given outside it has no effect")
    for model in model_configs(cfg):
        warnings += [] if model.is_external else _unused_by_builtin_engine(model)
    return list(dict.fromkeys(warnings))


def _unused_by_builtin_engine(cfg: Config) -> list[str]:
    warnings = []
    if keys := ", ".join(sorted(cfg.engine_options.keys() - set(APPLIED_OPTIONS))):
        warnings.append(f"the built-in engine ignores these keys, which are for external engines: {keys}")
    if cfg.engine_args:
        warnings.append("the built-in engine ignores extra engine arguments; drop them, or pass --engine")
    if cfg.download_dir:
        warnings.append("the built-in engine ignores download_dir; set HF_HUB_CACHE instead")
    if "rdma" in cfg.cache_transfer_protocol:
        warnings.append("the built-in engine does not speak RDMA; it uses TCP on --rdma-comm-ports instead")
    return warnings

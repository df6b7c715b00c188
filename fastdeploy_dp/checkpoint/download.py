"""Turns a hub name or a path into local files, for the built-in engine or an external one."""

import json
import logging
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from urllib.parse import quote

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.errors import ConfigError, StartupError, UserError
from fastdeploy_dp.known_engines import KNOWN_ENGINES

_SETTINGS = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    "*.index.json",
]
_WEIGHTS = ["model*.safetensors"]
# The hub client draws its progress bars only on a terminal. These lines are for the log and the status page.
progress = logging.getLogger(__name__)
DEFAULT_QUANTIZATION = "Q4_K_M"  # as in llama.cpp
# A hub repository often holds the same weights again in other programs' formats. These are not downloaded.
_OTHER_FORMS = ("*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.pth")
_OTHER_FOLDERS = ("onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def local_folder(model: str) -> Path | None:
    """The folder that `model` names, or None for a hub name. Raises ConfigError if it is neither."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise ConfigError(f"--model {model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ConfigError(f"--model {model}: no such folder; give a folder or a hub name like owner/model")
    return None


def fetch_model(model: str, revision: str) -> Path:
    """The folder of one fixed snapshot, downloaded if need be. Raises ConfigError or StartupError."""
    return local_folder(model) or ask_hub(
        model,
        revision,
        partial(_download_builtin, model, revision),
        partial(_from_cache_builtin, model, revision),
    )


def ask_hub(
    model: str, revision: str, download: Callable[[], Path], from_cache: Callable[[str], Path]
) -> Path:
    """Calls `download`, and turns the hub's refusals into ConfigError or StartupError.

    If the hub cannot be used, calls `from_cache` with the reason instead.
    """
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return from_cache("HF_HUB_OFFLINE is set; unset it for one start")
    try:
        return download()
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{model} has no revision {revision}; check --revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"--model {model} is neither a folder nor on the hub; check it, or set HF_TOKEN if it is private"
        ) from None
    except (ConfigError, StartupError):
        raise
    except Exception as error:  # each version of the hub client raises its own HTTP library's errors
        cause = str(error).strip().partition("\n")[0]
        return from_cache(f"the download failed ({cause}); check the name and the network")


def _list_files(model: str, revision: str) -> list[str]:
    """Sends the request of `HfApi.model_info`. Importing `HfApi` would add 0.3 s to every start."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        validate_repo_id,
    )

    validate_repo_id(model)
    url = f"{constants.ENDPOINT}/api/models/{model}/revision/{quote(revision, safe='')}"
    response = get_session().get(url, headers=build_hf_headers(), timeout=20)
    hf_raise_for_status(response)
    return [file["rfilename"] for file in response.json().get("siblings") or ()]


def _download_builtin(model: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    files = [name for name in _list_files(model, revision) if "/" not in name]

    def matching(patterns: list[str]) -> list[str]:
        return [name for name in files if any(fnmatch(name, pattern) for pattern in patterns)]

    if "config.json" not in files:
        raise ConfigError(f"{model} has no config.json; the built-in engine needs a Hugging Face model")
    # Asking by the revision's name makes the hub client record its commit, which an offline start needs.
    folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
    read_spec(folder)  # refuses a model that cannot run before its weights are fetched
    commit = folder.name
    if not matching(_WEIGHTS) or "tokenizer.json" not in files:
        raise ConfigError(f"{model} lacks model.safetensors or tokenizer.json; choose a model that has both")
    # The weights are downloaded last, so a cached snapshot that has them is complete.
    missing = [name for name in matching(_SETTINGS) + matching(_WEIGHTS) if not (folder / name).exists()]
    download_files(model, missing, commit)
    return folder


def download_files(
    model: str, names: list[str], commit: str | None, cache_dir: str | None = None, token: str | None = None
) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    sizes = [
        get_hf_file_metadata(hf_hub_url(model, name, revision=commit), token).size or 0 for name in names
    ]
    (folder := Path(cache_dir or constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    check_disk_space(folder, sum(sizes), f"downloading {model}", "--download-dir" if cache_dir else "HF_HOME")
    said = None
    for index, name in enumerate(names):
        line = f"downloading {model} ({sum(sizes[:index]) / 1e9:.2f} of {sum(sizes) / 1e9:.2f} GB)"
        if line != said:
            progress.info(said := line)
        hf_hub_download(model, name, revision=commit, cache_dir=cache_dir, token=token)


def _from_cache_builtin(model: str, revision: str, why_not_hub: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and weight_files(Path(config).parent):
            return Path(config).parent
    except ValueError:
        pass  # an invalid hub name, or an unfinished download
    raise StartupError(f"{model} is not in the local cache, and {why_not_hub}")


def check_disk_space(folder: Path, needed: int, purpose: str, setting: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StartupError(
            f"{purpose} needs {needed / 1e9:.2f} GB in {folder}, which has {free / 1e9:.2f} GB free; "
            f"make room, or point {setting} at a larger disk"
        )


@dataclass(frozen=True)
class HubAccess:
    """None leaves the choice to the hub's client and its variables."""

    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    @staticmethod
    def of(download_dir: str | None, engine_options: Mapping[str, object]) -> "HubAccess":
        token = engine_options.get("hf_token")  # true stands for the saved token
        folder = download_dir and str(Path(download_dir).expanduser().absolute())
        return HubAccess(folder, None if token is None or isinstance(token, bool) else str(token))


_DEFAULT_ACCESS = HubAccess()


def has_experts(model: str, revision: str, hub: HubAccess, *, download: bool) -> bool | None:
    """Whether it is a mixture-of-experts model. None if that takes a download and `download` is false."""
    file: Path | None = Path(model).expanduser() / "config.json"
    if not Path(model).expanduser().exists() and _HUB_NAME.fullmatch(model):
        file = _config_from_hub(model, revision, hub, download)
    if file is None:
        return None
    with suppress(OSError, ValueError, RecursionError):  # the engine will say what is wrong with the model
        return _names_experts(json.loads(file.read_bytes()))
    return False


def _config_from_hub(model: str, revision: str, hub: HubAccess, download: bool) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    def fetch(*, offline: bool) -> Path:
        return Path(
            hf_hub_download(model, "config.json", revision=revision, local_files_only=offline, **vars(hub))
        )

    def fetch_if_listed() -> Path:
        try:
            return fetch(offline=False)
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):  # the hub is out of reach
                raise
            return Path()

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        return fetch(offline=True)
    return (
        ask_hub(model, revision, fetch_if_listed, lambda why: _from_cache(model, revision, hub, why))
        if download
        else None
    )


def _names_experts(config: object) -> bool:
    """A vision model has its language model's settings in a section."""
    if not isinstance(config, dict):
        return False
    return any(map(config.get, _EXPERT_COUNTS)) or any(
        _names_experts(config.get(key)) for key in _TEXT_SECTIONS
    )


def local_model(engine: str, model: str) -> Path | None:
    """The file or folder that `model` names on this machine, or None if it is not a local path.

    Raises ConfigError if it looks like a path but does not exist.
    """
    traits = KNOWN_ENGINES[engine]
    # Links are not resolved: in the hub's cache, only the links have the names by which shards are found.
    path = Path(model).expanduser().absolute()
    if not path.exists():
        looks_like_path = model.startswith((".", "/", "~")) or model.endswith(".gguf")
        if looks_like_path and not traits.accepts_any_model_name and "://" not in model:
            raise ConfigError(f"--model {model}: no such file or folder; give an existing path or a hub name")
        return None
    return _gguf_in(path, "", model) if traits.loads_gguf and path.is_dir() else path


def fetch_for_engine(engine: str, model: str, revision: str, hub: HubAccess = _DEFAULT_ACCESS) -> Path:
    """The absolute path of the model, which is downloaded if necessary. Raises a UserError.

    Returns the empty `Path()` if the engine must find the model by itself.
    """
    if path := local_model(engine, model):
        return path
    traits = KNOWN_ENGINES[engine]
    name, quantization = model, None
    if traits.loads_gguf:
        name, _, quantization = model.partition(":")  # as in owner/model-GGUF:Q8_0
    elif not _HUB_NAME.fullmatch(name):
        return Path()
    try:
        folder = ask_hub(
            name,
            revision,
            lambda: _download(name, revision, hub, quantization),
            lambda why_not_hub: _from_cache(name, revision, hub, why_not_hub),
        )
    except UserError as error:
        if not traits.has_other_model_sources:
            raise
        print(f"{error}. Leaving it to the engine, which may have other sources", file=sys.stderr)
        return Path()
    return folder if quantization is None else _gguf_in(folder, quantization, model)


def _download(model: str, revision: str, hub: HubAccess, quantization: str | None) -> Path:
    """Returns the snapshot's folder.

    If `quantization` is None, this downloads a Hugging Face model. Otherwise it downloads only that
    quantization's GGUF files, and a vision projector if there is one. An empty string selects the default.
    """
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub import try_to_load_from_cache as cached

    info = HfApi(token=hub.token).model_info(model, revision=revision, timeout=20)
    files = [file.rfilename for file in info.siblings or ()]
    if quantization is None:
        has_safetensors = any(name.endswith(".safetensors") for name in files)
        unwanted = (*_OTHER_FORMS, *_OTHER_FOLDERS, *(["*.bin"] if has_safetensors else []))
        wanted = [name for name in files if not any(fnmatch(name, pattern) for pattern in unwanted)]
    else:
        stem = _choose_gguf(files, quantization, model).removesuffix(".gguf").partition("-00001-of-")[0]
        wanted = [name for name in files if re.fullmatch(rf"{re.escape(stem)}(-\d+-of-\d+)?\.gguf", name)]
        wanted += sorted(name for name in files if fnmatch(name, "mmproj*.gguf"))[:1]
    if not wanted:
        raise ConfigError(f"{model} has no files that the engine could run; check --model")
    missing = [name for name in wanted if not isinstance(cached(model, name, hub.cache_dir, info.sha), str)]
    download_files(model, missing, info.sha, **vars(hub))
    # A download by the revision's name makes the hub client record which commit that name stands for, and an
    # offline start needs that record. It is written last, so it also shows that the snapshot is complete.
    return Path(hf_hub_download(model, wanted[0], revision=revision, **vars(hub))).parents[
        wanted[0].count("/")
    ]


def _from_cache(model: str, revision: str, hub: HubAccess, why_not_hub: str) -> Path:
    from huggingface_hub import constants

    store = Path(hub.cache_dir or constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"))
    reference = store / "refs" / revision
    folder = store / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    if not folder.is_dir():
        raise StartupError(f"{model} is not in the local cache, and {why_not_hub}")
    return folder


def _gguf_in(folder: Path, quantization: str, model: str) -> Path:
    names = [str(path.relative_to(folder)) for glob in ("*.gguf", "*/*.gguf") for path in folder.glob(glob)]
    return folder / _choose_gguf(names, quantization, model)


def _choose_gguf(files: list[str], quantization: str, model: str) -> str:
    models = [
        n for n in sorted(files) if n.endswith(".gguf") and "mmproj" not in n and not _LATER_SHARD.search(n)
    ]
    if not models:
        raise ConfigError(f"{model} has no GGUF file, which llama-server needs; give one in --model")
    if len(models) == 1 and not quantization:
        return models[0]
    tag = re.compile(rf"(^|[-./_]){re.escape(quantization or DEFAULT_QUANTIZATION)}[-.]", re.IGNORECASE)
    if chosen := next(filter(tag.search, models), None):
        return chosen
    raise ConfigError(
        f"cannot choose a GGUF file: {model} has {', '.join(models[:12])}; "
        "name one file in --model, or add a quantization to the hub name, like :Q8_0"
    )

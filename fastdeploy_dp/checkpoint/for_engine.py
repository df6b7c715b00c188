"""Finds or downloads the model of an external engine. Only the engine checks whether it can run it."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from fastdeploy_dp.checkpoint.download import ask_hub, download_files
from fastdeploy_dp.errors import ConfigError, StartupError, UserError
from fastdeploy_dp.known_engines import KNOWN_ENGINES

DEFAULT_QUANTIZATION = "Q4_K_M"  # as in llama.cpp
# A hub repository often holds the same weights again in other programs' formats. These are not downloaded.
_OTHER_FORMS = ("*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.pth")
_OTHER_FOLDERS = ("onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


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

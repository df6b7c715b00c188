"""Turns a hub name or a path into local files, for the built-in engine or an external one.

The hub client's `snapshot_download` does not fit here. It checks no disk space, reports progress only on a
terminal, and records a snapshot before it is complete.
"""

import json
import logging
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.errors import ConfigError, StartupError, UserError
from fastdeploy_dp.known_engines import KNOWN_ENGINES

DEFAULT_QUANTIZATION = "Q4_K_M"  # as in llama.cpp
_WEIGHTS, _MISTRAL_WEIGHTS = "model*.safetensors", "consolidated*.safetensors"
_BUILTIN_FILES = (
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    _WEIGHTS,
)
# A hub repository often holds the same weights again in other programs' formats. These are not downloaded.
_OTHER_FORMS = ("*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.pth")
_OTHER_FOLDERS = ("onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*")
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")

progress = logging.getLogger(__name__)  # for the launcher's log and the status page


@dataclass(frozen=True)
class HubAccess:
    """An external engine's options for the download. None leaves the choice to the hub's client."""

    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    load_format: str = "auto"  # vLLM's

    @staticmethod
    def of(download_dir: str | None, engine_options: Mapping[str, object]) -> "HubAccess":
        token = engine_options.get("hf_token")  # true stands for the saved token
        return HubAccess(
            download_dir and str(Path(download_dir).expanduser().absolute()),
            None if token is None or isinstance(token, bool) else str(token),
            str(engine_options.get("load_format", "auto")).lower(),
        )


_DEFAULT_ACCESS = HubAccess()


class _Snapshot:
    """One revision of a model, on the hub and in the hub client's cache."""

    def __init__(self, model: str, revision: str, hub: HubAccess) -> None:
        from huggingface_hub import constants

        self.model, self._revision, self._hub = model, revision, hub
        self._store = Path(hub.cache_dir or constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"))
        self._reference = self._store / "refs" / revision  # holds the commit that the revision stands for
        self._recorded = self._reference.read_text().strip() if self._reference.is_file() else revision
        self._commit = self._recorded

    @property
    def folder(self) -> Path:
        return self._store / "snapshots" / self._commit

    def fetch(self, download: Callable[[list[str]], None], check_cached: Callable[[Path], object]) -> Path:
        """Gives `download` the names of the hub's files. Without the hub, the cached folder must do.

        `check_cached` raises ValueError or OSError if that is unfinished. Raises ConfigError or StartupError.
        """
        from huggingface_hub import constants, errors

        model, cached, why = self.model, self.folder, "HF_HUB_OFFLINE is set; unset it for one start"
        try:
            if not constants.HF_HUB_OFFLINE:
                download(self._list_files())
                return self.folder
        except errors.GatedRepoError:
            raise StartupError(f"{model} is gated; accept its terms on the hub and set HF_TOKEN") from None
        except errors.RevisionNotFoundError:
            raise ConfigError(f"{model} has no revision {self._revision}; check --revision") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            remedy = "check it, or set HF_TOKEN if it is private"
            raise ConfigError(f"--model {model} is neither a folder nor on the hub; {remedy}") from None
        except UserError:
            raise
        except Exception as error:  # each version of the hub client raises its own HTTP library's errors
            cause = str(error).strip().partition("\n")[0]
            why = f"the download failed ({cause}); check the name and the network"
        with suppress(ValueError, OSError):
            check_cached(cached)
            return cached
        raise StartupError(f"{model} is not in the local cache, and {why}")

    def _list_files(self) -> list[str]:
        """Sends the request of `HfApi.model_info`. Importing `HfApi` would add 0.3 s to every start."""
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            validate_repo_id,
        )

        validate_repo_id(self.model)
        url = f"{constants.ENDPOINT}/api/models/{self.model}/revision/{quote(self._revision, safe='')}"
        response = get_session().get(url, headers=build_hf_headers(token=self._hub.token), timeout=20)
        hf_raise_for_status(response)
        self._commit = response.json()["sha"]
        return [file["rfilename"] for file in response.json().get("siblings") or ()]

    def download(self, names: list[str]) -> None:
        """Skips the files that are there already."""
        if not (names := [name for name in names if not (self.folder / name).exists()]):
            return
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        model, commit, cache_dir, token = self.model, self._commit, self._hub.cache_dir, self._hub.token
        sizes = [get_hf_file_metadata(hf_hub_url(model, n, revision=commit), token).size or 0 for n in names]
        (cache := self._store.parent).mkdir(parents=True, exist_ok=True)
        check_disk_space(
            cache, sum(sizes), f"downloading {model}", "--download-dir" if cache_dir else "HF_HOME"
        )
        said = None
        for index, name in enumerate(names):
            line = f"downloading {model} ({sum(sizes[:index]) / 1e9:.2f} of {sum(sizes) / 1e9:.2f} GB)"
            if line != said:
                progress.info(said := line)
            hf_hub_download(model, name, revision=commit, cache_dir=cache_dir, token=token)

    def mark_complete(self) -> None:
        """A start without the hub finds a snapshot only by this record."""
        if self._commit == self._recorded:
            return
        with suppress(OSError):  # a read-only cache is still usable
            self._reference.parent.mkdir(parents=True, exist_ok=True)
            draft = self._store / f"reference-{secrets.token_hex(8)}"
            draft.write_text(self._commit)
            draft.replace(self._reference)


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


def fetch_model(model: str, revision: str) -> Path:
    """The built-in engine's folder, downloaded if need be. Raises ConfigError or StartupError."""
    if folder := local_folder(model):
        return folder
    snapshot = _Snapshot(model, revision, _DEFAULT_ACCESS)

    def download(files: list[str]) -> None:
        if "config.json" not in files:
            raise ConfigError(f"{model} has no config.json; the built-in engine needs a Hugging Face model")
        snapshot.download(["config.json"])
        read_spec(snapshot.folder)  # refuses a model that cannot run before its weights are fetched
        if not _matching(files, _WEIGHTS) or "tokenizer.json" not in files:
            raise ConfigError(
                f"{model} lacks model.safetensors or tokenizer.json; choose a model that has both"
            )
        snapshot.download(_matching(files, *_BUILTIN_FILES))
        snapshot.mark_complete()

    return snapshot.fetch(download, weight_files)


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
    snapshot = _Snapshot(name, revision, hub)

    def download(files: list[str]) -> None:
        if quantization is not None:
            wanted = _gguf_files(files, quantization, model)
        else:  # given both sets, vLLM loads Mistral's own, and then also uses Mistral's config and tokenizer
            wanted = _usual_files(files, engine == "vllm" and hub.load_format in ("auto", "mistral"))
        if not wanted:
            raise ConfigError(f"{name} has no files that the engine could run; check --model")
        snapshot.download(wanted)
        snapshot.mark_complete()

    try:
        folder = snapshot.fetch(download, Path.stat)
    except UserError as error:
        if not traits.has_other_model_sources:
            raise
        print(f"{error}. Leaving it to the engine, which may have other sources", file=sys.stderr)
        return Path()
    return folder if quantization is None else _gguf_in(folder, quantization, model)


def _matching(files: list[str], *patterns: str) -> list[str]:
    """In the order of the patterns, whose `*` does not reach into a folder."""
    return [name for each in patterns for name in files if PurePosixPath("/", name).match(f"/{each}")]


def _usual_files(files: list[str], prefers_mistral: bool) -> list[str]:
    """One form of the weights, and all files that are not weights."""
    unwanted = {name for name in files if any(fnmatch(name, p) for p in (*_OTHER_FORMS, *_OTHER_FOLDERS))}
    if any(name.endswith(".safetensors") for name in files):
        unwanted |= {name for name in files if name.endswith(".bin")}
    usual, mistral = _matching(files, _WEIGHTS), _matching(files, _MISTRAL_WEIGHTS)
    if usual and mistral:
        unwanted.update(usual if prefers_mistral else mistral)
    return [name for name in files if name not in unwanted]


def _gguf_files(files: list[str], quantization: str, model: str) -> list[str]:
    """The shards of one quantization, and a vision projector if there is one."""
    stem = _choose_gguf(files, quantization, model).removesuffix(".gguf").partition("-00001-of-")[0]
    shards = [name for name in files if re.fullmatch(rf"{re.escape(stem)}(-\d+-of-\d+)?\.gguf", name)]
    return shards + sorted(_matching(files, "mmproj*.gguf"))[:1]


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


def has_experts(model: str, revision: str, hub: HubAccess, *, download: bool) -> bool | None:
    """Whether it is a mixture-of-experts model. None if that takes a download and `download` is false."""
    folder = Path(model).expanduser()
    if not folder.exists() and _HUB_NAME.fullmatch(model):
        snapshot = _Snapshot(model, revision, hub)
        if not ((folder := snapshot.folder) / "config.json").exists():
            if not download:
                return None
            folder = snapshot.fetch(
                lambda files: snapshot.download(_matching(files, "config.json")), Path.stat
            )
    with suppress(OSError, ValueError, RecursionError):  # the engine will say what is wrong with the model
        return _names_experts(json.loads((folder / "config.json").read_bytes()))
    return False


def _names_experts(config: object) -> bool:
    """A vision model has its language model's settings in a section."""
    if not isinstance(config, dict):
        return False
    return any(map(config.get, _EXPERT_COUNTS)) or any(
        _names_experts(config.get(key)) for key in _TEXT_SECTIONS
    )


def check_disk_space(folder: Path, needed: int, purpose: str, setting: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StartupError(
            f"{purpose} needs {needed / 1e9:.2f} GB in {folder}, which has {free / 1e9:.2f} GB free; "
            f"make room, or point {setting} at a larger disk"
        )

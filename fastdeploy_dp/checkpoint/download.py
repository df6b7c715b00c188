"""Turns a hub name or a path into a local folder."""

import logging
import shutil
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from urllib.parse import quote

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.errors import ConfigError, StartupError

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
        model, revision, partial(_download, model, revision), partial(_from_cache, model, revision)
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


def _download(model: str, revision: str) -> Path:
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


def _from_cache(model: str, revision: str, why_not_hub: str) -> Path:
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

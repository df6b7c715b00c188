"""Which tokens end a model's answer."""

from pathlib import Path

import msgspec

from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_json


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """The one field of tokenizer.json that is needed. Its vocabulary, megabytes long, is skipped."""

    added_tokens: list[_AddedToken] = []


def eos_token_ids(folder: Path, spec: ModelSpec) -> frozenset[int]:
    """The config's end tokens plus the tokenizer's. Some chat models name theirs only in the latter."""
    token = read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    try:
        added = msgspec.json.decode(
            (folder / "tokenizer.json").read_bytes(), type=_TokenizerFile
        ).added_tokens
    except (OSError, msgspec.DecodeError):
        added = []  # the engine works on token ids, so it can run without a tokenizer
    return frozenset(spec.eos_token_ids) | {entry.id for entry in added if entry.content == text}

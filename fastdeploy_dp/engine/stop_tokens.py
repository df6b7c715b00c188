"""Which tokens end a model's answer."""

from pathlib import Path

import msgspec

from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_json


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """Decoding only this field skips the vocabulary, which is megabytes long."""

    added_tokens: list[_AddedToken] = []


def eos_token_ids(folder: Path, spec: ModelSpec) -> frozenset[int]:
    """Some chat models name their end of turn only in the tokenizer's settings."""
    token = read_json(folder / "tokenizer_config.json", required=False).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    try:
        added = msgspec.json.decode(
            (folder / "tokenizer.json").read_bytes(), type=_TokenizerFile
        ).added_tokens
    except (OSError, msgspec.DecodeError):
        added = []  # the engine deals in ids, and can run without a tokenizer
    return frozenset(spec.eos_token_ids) | {entry.id for entry in added if entry.content == text}

"""Versions of a model's weights, and the messages with which a running rank takes on another."""

import re
from typing import Literal

from msgspec import Struct

# What a pause does with open answers: lets them end, ends them with what they have, or holds them.
PauseMode = Literal["wait", "abort", "keep"]
WEIGHTS_NAME = re.compile(r"[\w.:@+/=-]{1,128}", re.ASCII)  # it goes into headers and JSON as it is
RESET_CACHE = "/reset_prefix_cache"


class Weights(Struct, frozen=True, array_like=True):
    """One version. Clients see the name, which a trainer may change or use twice."""

    id: str = ""  # see `weights_id`
    name: str = ""


def weights_id(model_version: str, update: str = "") -> str:
    """Without an `update`, that of the weights which the model's own files have."""
    return f"{model_version}@{update}"


def model_version_of(weights: str) -> str:
    return weights.rpartition("@")[0]


def update_of(weights: str) -> str:
    return weights.rpartition("@")[2]


class LoadWeights(Struct, frozen=True, tag=True):
    """From a rank's launcher, once the rank is idle. A rank that has these weights already only answers."""

    weights: Weights
    folder: str | None  # None if a trainer has sent them to the engine itself
    identity: str  # of the files in the folder
    keeps_cache: bool


class HasWeights(Struct, frozen=True, tag=True):
    """A rank's answer to LoadWeights. API servers get one before the change too, since they may lag."""

    id: str  # empty while it loads, or if a failure may have left a mix
    error: str | None = None

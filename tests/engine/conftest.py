from functools import cache

import pytest

from fastdeploy_dp.checkpoint.download import fetch_model
from harness.tiny_models import FAMILIES, write_tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function from a tiny family's name, or a hub name, to a folder that tests must not change."""

    @cache
    def folder(name):
        if name in FAMILIES:
            return write_tiny_model(tmp_path_factory.mktemp(name), name)
        return fetch_model(name, "main")

    return folder

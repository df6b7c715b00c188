"""Tests that need root or an outside program skip for a user, but never in CI."""

import os

import pytest


def needs(condition, why):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return condition

import json
import os
from dataclasses import dataclass

import pytest

from fastdeploy_dp.cli.main import main
from fastdeploy_dp.external.options import split_flags


def flags(rank):
    """The value of each flag in a planned rank's command."""
    return {each.spelling: each.value for each in split_flags(rank["command"])}


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def ranks(self):
        assert self.code == 0, self.err
        return json.loads(self.out)["ranks"]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process, on a machine with no accelerator and no variable of ours."""
    for name in list(os.environ):
        if name.startswith("FD_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*argv, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            try:
                code = main([str(word) for word in argv])
            except SystemExit as stop:
                code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def plan(cli):
    return lambda *argv, **variables: cli("serve", "--dry-run", "--json", *argv, **variables)

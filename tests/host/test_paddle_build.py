import sys

import pytest

from fastdeploy_dp import StartupError
from fastdeploy_dp.host.paddle_build import check_paddle, paddle_has_gpu


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes an environment that holds only the named distributions."""

    def install(*distributions):
        for name in distributions:
            (info := tmp_path / f"{name.replace('-', '_')}-3.3.0.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: 3.3.0\n")
            (tmp_path / "paddle.py").touch()
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        monkeypatch.delitem(sys.modules, "paddle", raising=False)

    return install


@pytest.mark.parametrize(("name", "has_gpu"), [("paddlepaddle", False), ("paddlepaddle-gpu", True)])
def test_one_build_is_accepted_without_importing_it(install, name, has_gpu):
    install(name)
    check_paddle()
    assert paddle_has_gpu() == has_gpu
    assert "paddle" not in sys.modules


def test_two_builds_collide(install):
    install("paddlepaddle", "paddlepaddle-gpu")
    with pytest.raises(StartupError, match="both installed"):
        check_paddle()


def test_a_missing_build_is_named(install):
    install()
    with pytest.raises(StartupError, match="pip install paddlepaddle"):
        check_paddle()

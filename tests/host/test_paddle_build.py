import sys

import pytest

from fastdeploy_dp import StartupError
from fastdeploy_dp.host import check_paddle, paddle_has_gpu


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes an environment that holds only the named distributions."""

    def install(*distributions, version="3.3.0"):
        for name in distributions:
            (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (tmp_path / ("paddle.py" if "paddle" in name else f"{name}.py")).touch()
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        for module in ("paddle", "llvmlite"):
            monkeypatch.delitem(sys.modules, module, raising=False)

    return install


@pytest.mark.parametrize(("name", "has_gpu"), [("paddlepaddle", False), ("paddlepaddle-gpu", True)])
def test_one_build_is_accepted_without_importing_it(install, name, has_gpu):
    install(name, *([] if has_gpu else ["llvmlite"]))
    check_paddle()
    assert paddle_has_gpu() == has_gpu
    assert "paddle" not in sys.modules


def test_the_old_gpu_build_on_pypi_is_refused(install):
    install("paddlepaddle-gpu", version="2.6.2")
    with pytest.raises(StartupError, match=r"paddlepaddle-gpu 3\.3 or later, not 2\.6\.2"):
        check_paddle()


@pytest.mark.parametrize("version", ["3.10.0", "3.4.0.dev20260101", "0.0.0"])
def test_later_builds_and_those_from_source_are_accepted(install, version):
    install("paddlepaddle-gpu", version=version)
    check_paddle()
    assert paddle_has_gpu()


def test_two_builds_collide(install):
    install("paddlepaddle", "paddlepaddle-gpu")
    with pytest.raises(StartupError, match="both installed"):
        check_paddle()


@pytest.mark.parametrize(
    ("there", "missing"), [([], "paddlepaddle llvmlite"), (["paddlepaddle"], "llvmlite")]
)
def test_what_is_missing_is_named(install, there, missing):
    install(*there)
    with pytest.raises(StartupError, match=f"pip install {missing}`"):
        check_paddle()

import os

import pytest

from fastdeploy_dp.launcher.disk_folders import claim_state_folder


@pytest.fixture
def claim(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    return lambda name, warn=pytest.fail: claim_state_folder(name, tmp_path_factory.mktemp("run"), warn)


def test_the_next_start_gets_the_same_folder_unless_it_is_in_use(claim):
    first, second = claim("host-8000"), claim("host-8000")
    assert first.path != second.path and first.path.stat().st_mode & 0o777 == 0o700
    (first.path / "responses").mkdir()
    first.release()
    assert (claim("host-8000").path / "responses").exists()


def test_expired_responses_are_swept_but_not_a_spec_or_a_folder_in_use(claim):
    expired, with_spec, in_use = folders = [claim(name) for name in "abc"]
    (with_spec.path / "spec.json").touch()
    for folder in folders:
        (folder.path / "responses").mkdir()
        for path in (*folder.path.iterdir(), folder.path):
            os.utime(path, (0, 0))
    expired.release(), with_spec.release()
    claim("d")
    assert not expired.path.exists()
    assert [os.listdir(each.path) for each in (with_spec, in_use)] == [["spec.json"], ["responses"]]


def test_an_unwritable_home_gives_a_temporary_folder_and_a_warning(claim, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    folder = claim("host-8000", (warnings := []).append)
    assert "set XDG_STATE_HOME" in warnings[0] and folder.path.is_dir()
    folder.release()
    assert not folder.path.exists()

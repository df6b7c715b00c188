import shutil

import pytest

from fastdeploy_dp import StartupError
from fastdeploy_dp.ipc.run_folder import RunFolder, folder_path, own_folders, sweep_abandoned

HOLD = "folder = run_folder.RunFolder('one'); print(); input(); folder.release()"


def test_the_last_holder_removes_the_folder(peer):
    folder = RunFolder("one")
    assert folder.path.stat().st_mode & 0o777 == 0o700
    (folder.path / "socket").touch()
    other = peer(HOLD)
    folder.release()
    assert (folder.path / "socket").exists()
    other.communicate("\n", timeout=30)
    assert own_folders() == []


def test_a_folder_is_swept_only_once_its_holder_is_dead(peer):
    holder = peer(HOLD)
    assert list(sweep_abandoned()) == []
    holder.kill()
    holder.wait(30)
    assert list(sweep_abandoned()) == [folder_path("one")]
    assert own_folders() == []


def test_what_we_did_not_make_is_neither_used_nor_removed(tmp_path):
    (documents := tmp_path / "documents").mkdir(mode=0o700)
    (documents / "thesis").touch()
    folder_path("link").symlink_to(documents)
    folder_path("open").mkdir()
    folder_path("open").chmod(0o755)
    for suffix in ("link", "open"):
        with pytest.raises(StartupError, match="cannot use the run folder"):
            RunFolder(suffix)
    assert list(sweep_abandoned()) == []
    assert len(own_folders()) == 2 and (documents / "thesis").exists()


def test_a_renewed_folder_outlives_those_who_held_the_deleted_one():
    folder, other = RunFolder("one"), RunFolder("one")
    assert not folder.renew()
    shutil.rmtree(folder.path)
    assert folder.renew()
    other.release()
    assert list(sweep_abandoned()) == [] and own_folders() == [folder.path]
    folder.release()
    assert own_folders() == []

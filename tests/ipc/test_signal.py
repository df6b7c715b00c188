import numpy as np
import pytest

from fastdeploy_dp import IPCSignal
from fastdeploy_dp.ipc.run_folder import own_folders

ATTACH = "signal = IPCSignal('ready', np.zeros(2, np.int32), np.int32, 6100, create=False)\n"


def ready(length=2, suffix=6100, create=True):
    return IPCSignal("ready", np.zeros(length, np.int32), np.int32, suffix, create)


def test_writes_are_seen_both_ways_and_outlive_the_writer(peer):
    signal = ready()
    rank = peer(ATTACH + "signal.value[1] = 7; print(); input(); print(signal.value[0]); signal.clear()")
    assert signal.value.tolist() == [0, 7]
    signal.value[0] = 3
    assert rank.communicate("\n", timeout=30)[0] == "3\n"
    assert ready(create=False).value.tolist() == [3, 7]


def test_growing_keeps_other_views_live(peer):
    signal = ready()
    rank = peer(ATTACH + "print(); input(); signal.value[0] = 5")
    signal.grow(5000)
    rank.communicate("\n", timeout=30)
    assert (len(signal.value), signal.value[0], signal.value[1:].any()) == (5000, 5, False)


def test_creating_copies_the_array_in_and_replaces_an_earlier_signal():
    ready().value[:] = 9
    IPCSignal("ready", np.array([1, 2], np.int32), np.int32, 6100)
    assert ready(create=False).value.tolist() == [1, 2]


def test_suffixes_keep_deployments_apart():
    first, second = ready(suffix=1), ready(suffix=None)
    first.value[0] = 1
    assert second.value[0] == 0


def test_the_creator_leaves_nothing():
    signal = ready()
    signal.value[0] = 4
    signal.clear()
    signal.clear()
    assert (own_folders(), signal.value[0]) == ([], 4)
    with pytest.raises(FileNotFoundError):
        ready(create=False)


def test_attaching_beyond_the_end_is_refused():
    ready()
    with pytest.raises(ValueError, match="smaller than"):
        ready(3, create=False)


@pytest.mark.parametrize(
    ("name", "length", "dtype", "suffix"),
    [("a/b", 1, np.int32, 1), ("a", 0, np.int32, 1), ("a", 1, np.int64, 1), ("a", 1, np.int32, "x/y")],
)
def test_bad_arguments_make_nothing(name, length, dtype, suffix):
    with pytest.raises(ValueError):
        IPCSignal(name, np.zeros(length, np.int32), dtype, suffix)
    assert own_folders() == []

import signal

import pytest

from fastdeploy_dp import StartupError
from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.ipc.control import RollingRestart, Scale, SetEnabled, SetRole
from fastdeploy_dp.launcher.changes import changed
from fastdeploy_dp.launcher.parent_link import Signalled
from fastdeploy_dp.launcher.saved_spec import SavedSpec
from fastdeploy_dp.launcher.state import initial_state
from tests.simulation.world import World


@pytest.fixture
def world():
    world = World("three ranks")
    world.run(SetEnabled(1, False))
    world.run(RollingRestart({"model": "new"}))
    return world


def next_start(world, folder, **settings):
    """Returns the changed settings, the disabled ranks and the log."""
    log, old = [], world.head.state
    SavedSpec(folder, pytest.fail).save(old)
    state = initial_state(old.node, "1", changed(world.head.cfg, settings), Credentials(), None, 0.0)
    SavedSpec(folder, log.append).restore(state)
    return state.model.rollout.release.changes.settings, set(state.model.restored), log


@pytest.mark.parametrize(("number", "is_kept"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_sigterm_keeps_the_spec_and_ctrl_c_forgets_it(world, tmp_path, number, is_kept):
    world.head.post(Signalled(number))
    settings, disabled, _ = next_start(world, tmp_path, max_concurrency=9)  # which is no model's setting
    assert (settings, disabled) == (({"model": "new"}, {1}) if is_kept else ({}, set()))


def test_other_launch_settings_drop_it_and_the_start_says_so(world, tmp_path):
    settings, disabled, log = next_start(world, tmp_path, max_num_seqs=3)
    assert not settings and not disabled and "the settings have changed" in log[0]


def test_settings_that_a_reload_has_applied_count_as_launch_settings(world, tmp_path):
    world.reload(max_num_seqs=3)
    assert next_start(world, tmp_path, max_num_seqs=3)[:2] == ({"model": "new"}, {1})


def restart(world, folder):
    """Returns the role and the state of each rank."""
    SavedSpec(folder, pytest.fail).save(world.head.state)
    world.restart_launcher(0, saved_spec=SavedSpec(folder, world.log.append))
    world.wait_until(world.is_healthy)
    return [(member.role, member.state) for member in world.head.fleet.members]


MIXED, DISABLED = ("mixed", "ready"), ("mixed", "disabled")


def test_added_ranks_and_roles_outlive_two_restarts(world, tmp_path):
    for command in (Scale(5), SetRole(0, "prefill"), SetRole(3, "decode"), SetEnabled(4, False)):
        world.run(command)
    for _ in range(2):
        assert restart(world, tmp_path) == [
            ("prefill", "ready"),
            DISABLED,
            MIXED,
            ("decode", "ready"),
            DISABLED,
        ]
        assert [(rank.plan.role, rank.release.version) for rank in world.ranks] == [
            (role, "new") for role in ("prefill", "mixed", "decode")
        ]


def test_removed_ranks_do_not_start_again(world, tmp_path):
    world.run(Scale(1))
    started = len(world.ranks_by_address)
    assert restart(world, tmp_path) == [MIXED] and len(world.ranks_by_address) == started + 1


def test_a_start_does_without_added_ranks_that_cannot_start(world, tmp_path):
    world.run(Scale(5))
    world.start_faults.append(lambda rank: rank.plan.rank == 3)
    assert restart(world, tmp_path) == [MIXED, DISABLED, MIXED]
    assert any("warning: going back to 3 ranks: rank 3 exited" in line for line in world.log)


def test_a_reload_of_dp_replaces_a_scale(tmp_path):
    world = World("three ranks")
    world.run(Scale(4))
    world.reload(dp=2)
    SavedSpec(tmp_path, pytest.fail).save(world.head.state)
    assert not list(tmp_path.iterdir())


def test_a_rollout_is_not_saved_before_it_has_reached_every_rank(world, tmp_path):
    world.send(RollingRestart({"model": "newer"}))
    world.wait_until(lambda: world.head.state.model.rollout.previous)
    assert next_start(world, tmp_path)[0] == {"model": "new"}
    assert (tmp_path / "spec.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "is damaged"),
        (b'{"format": 1, "models": {"a": {"chan', "is damaged"),
        (b'{"format": 1, "models": {"a": 5}}', "is damaged"),
        (b'{"format": "\xff"}', "is damaged"),
        (b'{"format": 2}', "has format 2"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_with_a_remedy_and_left_alone(world, tmp_path, text, reason):
    (tmp_path / "spec.json").write_bytes(text)
    with pytest.raises(StartupError, match=f"spec.json {reason}.*delete it"):
        SavedSpec(tmp_path, pytest.fail).restore(world.head.state)
    assert (tmp_path / "spec.json").read_bytes() == text

"""`ServerPool` without Ray."""

import os
import pickle
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from fastdeploy_dp import ConfigError, ServerPool, StartupError
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.procs.orphans import RUN_MARK
from harness.deployment import Stream, wait_for
from tests.platforms.pools import Trial, complete, press_ctrl_c, rank_behind, states


@pytest.fixture
def trial(tmp_path, tiny_model):
    return Trial(tmp_path, tiny_model)


def free_ports_in_a_row():
    """Below the range from which other tests get theirs."""
    for port in range(20000 + os.getpid() % 5000 * 2, 32000, 2):
        with ExitStack() as probes:
            try:
                for each in (port, port + 1):
                    probes.enter_context(socket.create_server(("127.0.0.1", each)))
            except OSError:
                continue
            return port
    raise AssertionError("no two ports in a row are free")


def test_each_replica_has_a_url_a_status_and_a_log_and_leaving_drains(trial):
    port = free_ports_in_a_row()
    pool = ServerPool(**trial.settings, replicas=2, served_model_name="tiny", base_port=port, api_key="key")
    with pool, ThreadPoolExecutor(1) as aside:
        assert pool.model == "tiny"
        assert pool.base_urls == [f"http://127.0.0.1:{port}/v1", f"http://127.0.0.1:{port + 1}/v1"]
        assert [rank_behind(url, "key") for url in pool.base_urls * 2] == [0, 1, 0, 1]
        assert {complete(url).status_code for url in (pool.base_url, *pool.base_urls)} == {401}
        assert not any("key" in process.cmdline() for process in trial.processes())
        assert [(replica["state"], replica["requests_total"]) for replica in pool.status()] == [
            ("ready", 2)
        ] * 2

        second = pool.endpoints[1]
        assert (second.replica_id, second.node_ip, second.port) == (1, "127.0.0.1", port + 1)
        assert (second.base_url, second.model_name) == (pool.base_urls[1], "tiny")
        with open(second.log_path) as log:
            assert pool.log_tail(1, lines=2) == "".join(log.readlines()[-2:]) != ""
        with pytest.raises(ConfigError, match="from 0 to 1"):
            pool.log_tail(2)

        (trial.faults / "hang_loading").touch()
        os.kill(pool.status()[1]["pid"], signal.SIGKILL)
        assert rank_behind(pool.base_urls[1], "key") in (0, 1)
        wait_for(lambda: states(pool) == ["ready", "restarting"])
        assert rank_behind(pool.base_urls[1], "key") == 0

        (trial.faults / "hold").write_text("2")
        unfinished = Stream(complete(pool.base_url, "key", stream=True, return_token_ids=True)).read_tokens(1)
        leaving = aside.submit(pool.stop)
        with open(f"{trial.settings['log_dir']}/launcher.log") as log:
            wait_for(lambda: "draining" in log.read())
        (trial.faults / "hold").unlink()
        assert len(unfinished.read().token_ids) == 4 and unfinished.done
        leaving.result()
    assert not trial.processes()
    assert states(pool) == ["stopped"] * 2 and pool.log_tail(0)


def test_auto_counts_cores_and_an_exception_leaves_nothing(trial):
    with pytest.raises(KeyError), ServerPool(**trial.settings, cpu_per_replica=os.cpu_count()) as pool:
        assert len(pool.base_urls) == 1 and rank_behind(pool.base_url) == 0
        with pytest.raises(TypeError, match="base_url"):
            pickle.dumps(pool)
        raise KeyError
    assert not trial.processes()


def test_a_killed_launcher_shows_in_the_status(trial):
    with ServerPool(**trial.settings, replicas=1) as pool:
        (launcher,) = set(trial.processes()) & set(psutil.Process().children())
        launcher.kill()
        wait_for(lambda: states(pool) == ["failed"])
        assert "killed by signal 9" in pool.status()[0]["last_error"]
    wait_for(lambda: not trial.processes())


def test_a_failed_start_raises_with_the_end_of_the_log(trial):
    (trial.faults / "exit_loading").touch()
    pool = ServerPool(**trial.settings, replicas=1, crash_budget=1)
    with pytest.raises(StartupError, match="the disk is on fire"):
        pool.start()
    assert not trial.processes()
    with pytest.raises(OperationError, match="has not started"):
        pool.status()


def test_another_server_on_a_replicas_port_is_not_taken_for_the_replica(trial):
    with socket.create_server(("127.0.0.1", 0)) as other:
        pool = ServerPool(**trial.settings, replicas=1, base_port=other.getsockname()[1])
        with pytest.raises(StartupError, match=r"\(base_port\) is taken"):
            pool.start()


@pytest.mark.parametrize("end", ["ctrl-c", "sigkill"])
@pytest.mark.slow
def test_ending_the_driver_while_replicas_load_leaves_nothing(trial, end):
    with trial.loading_driver() as driver:
        if end == "ctrl-c":
            press_ctrl_c(driver)
            assert not trial.processes()
    wait_for(lambda: not trial.processes())


def test_a_launchers_warning_keeps_its_level_in_a_json_log(trial, caplog):
    with ServerPool(**trial.settings, replicas=1, log_format="json") as pool:
        rank = psutil.Process(pool.status()[0]["pid"])
        shutil.rmtree(rank.environ()[RUN_MARK])
        wait_for(lambda: "made it again" in caplog.text)
    assert {record.levelname for record in caplog.records} == {"WARNING"}

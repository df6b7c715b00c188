import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import free_port, wait_for
from tests.operating import (
    BODY,
    install,
    is_refused,
    output_of,
    pids,
    succeeds,
    under_load,
)

pytestmark = pytest.mark.slow
TAKEOVER = "launcher/__main__.py"  # which the check of a new version does not run
RUN = "asyncio.run("


def install_broken(root, file, old, new):
    path = install(root, "2.0") / "fastdeploy_dp" / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("upgrade") / "installed"


@pytest.fixture(scope="module")
def deployment(launch_shared, root):
    flags = "--dp", 3, "--api-server-count", 2, "--probe-port", free_port()
    deployment = launch_shared(*flags, root=install(root, "1.0"))
    deployment.expected_exceptions += [
        "ZeroDivisionError",
        "ModuleNotFoundError",
    ]
    succeeds(deployment, "disable", 2)
    return deployment


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("gateway/app.py", "import pkgutil", "import not_installed", "No module named 'not_installed'"),
        ("ipc/protocol.py", "PROTOCOL_VERSION = ", "PROTOCOL_VERSION = 10 * ", "it speaks protocol"),
        (
            TAKEOVER,
            RUN,
            "1 / 0 and asyncio.run(",
            "has resumed, because the installed",
        ),
        ("launcher/parent_link.py", "    seen: int", "    renamed: int", "its parent cannot read"),
        (
            "gateway/app.py",
            "    _keep_tracing(gateway)",
            "    1 / 0",
            "the earlier version has taken over again",
        ),
    ],
    ids=["cannot start", "other protocol", "cannot take over", "unfit for the parent", "API server fails"],
)
def test_the_old_version_goes_on_if_the_new_one_is_broken(deployment, root, file, old, new, reason):
    before = pids(deployment.ranks())
    install_broken(root, file, old, new)
    with under_load(deployment) as answers:
        assert reason in is_refused(deployment, "upgrade", code=1)
    status = deployment.get("/status").json()
    assert len(answers) == 1 and pids(status["ranks"]) == before and status["version"].startswith("1.0+")


def test_after_a_refused_upgrade_every_process_restarts_from_the_running_code(deployment, root):
    install_broken(root, "errors.py", "class UserError", "raise SystemExit('broken')\nclass UserError")
    assert "broken" in is_refused(deployment, "upgrade", code=1)
    before = deployment.get("/status").json()
    killed = before["controller_pid"], before["api_servers"][0]["pid"], before["ranks"][0]["pid"]
    for pid in killed:
        os.kill(pid, signal.SIGKILL)

    def is_back():
        now = json.loads(output_of(deployment, "status", "--json"))
        new = now["controller_pid"], now["api_servers"][0]["pid"], now["ranks"][0]["pid"]
        return all(new) and not set(new) & set(killed) and now["ranks"][0]["state"] == "ready" and now

    assert wait_for(is_back)["version"].startswith("1.0+")
    assert deployment.complete().ok and "nothing to apply" in output_of(deployment, "reload")


def test_an_upgrade_lets_streams_finish_and_keeps_a_rank_disabled(deployment, root):
    before, unbroken = deployment.get("/status").json(), deployment.stream(**BODY).whole()
    install(root, "3.0")
    deployment.set_fault("hold", 7)
    stream = deployment.stream(**BODY).read_tokens(7)
    with ThreadPoolExecutor() as pool:
        upgrading = pool.submit(output_of, deployment, "upgrade")
        wait_for(
            lambda: any(
                s["version"].startswith("3.0") for s in deployment.get("/status").json()["api_servers"]
            )
        )
        assert "nothing to apply" in output_of(deployment, "reload")
        deployment.clear_fault("hold")
        assert stream.whole() == unbroken
        assert " to 3.0+" in upgrading.result()
    after = deployment.get("/status").json()
    assert pids(after["ranks"]) == pids(before["ranks"]) and after["ranks"][2]["state"] == "disabled"
    assert not set(pids(after["api_servers"])) & set(pids(before["api_servers"]))
    assert (
        after["totals"]["requests_total"] > before["totals"]["requests_total"] and not after["totals"]["open"]
    )

    assert "nothing has changed: 3.0+" in output_of(deployment, "upgrade")
    assert pids(deployment.get("/status").json()["api_servers"]) == pids(after["api_servers"])

    deployment.kill_rank(0)  # the new controller looks after the children that it has inherited
    wait_for(
        lambda: (rank := deployment.ranks()[0])["state"] == "ready" and rank["version"].startswith("3.0+")
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_in_the_middle_of_an_upgrade_leaves_nothing_behind(launch, tmp_path, number):
    deployment = launch("--dp", 1, root=install(tmp_path / "installed", "1.0"))
    folder = deployment.run_folder()
    disk = (folder / "disk").resolve()
    send_signal = f"__import__('os').kill({deployment.process.pid}, {number:d})\n{RUN}"
    install_broken(tmp_path / "installed", TAKEOVER, RUN, send_signal)
    deployment.command("upgrade")
    assert deployment.wait_exit() == (-number if number == signal.SIGKILL else 0)
    wait_for(lambda: not (deployment.processes() or folder.exists() or disk.exists()), 5)

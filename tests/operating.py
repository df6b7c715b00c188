"""What an operator does to a deployment, for the tests of every engine."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import requests
import yaml

from harness.deployment import PATIENCE, ROOT, Stream, wait_for

BODY = {"max_tokens": 40, "seed": 9}


@contextmanager
def under_load(deployment, others=(), **body):
    """Yields the set of different answers. Any failed request fails the test. `others` are more nodes."""
    stop, answers = threading.Event(), set()

    def client():
        while not stop.is_set():
            answers.add(tuple(deployment.stream(**BODY, **body).whole()[0]))

    for node in (deployment, *others):
        node.set_fault("slow", 0.02)
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            wait_for(lambda: answers or deployment.total("running") or any(each.done() for each in clients))
            yield answers
        finally:
            stop.set()
        for finished in clients:
            finished.result()
    for node in (deployment, *others):
        node.clear_fault("slow")


def succeeds(deployment, *arguments):
    output_of(deployment, *arguments)
    return deployment.ranks()


def output_of(deployment, *arguments):
    result = deployment.command(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def is_refused(deployment, *arguments, code=None):
    result = deployment.command(*arguments)
    assert result.returncode != 0 and "\nTraceback" not in result.stderr  # a quoted log may have one
    assert code in (None, result.returncode), result.stderr
    return result.stderr


def replace_controller(deployment, number=signal.SIGKILL):
    before = deployment.get("/status").json()["controller_pid"]
    os.kill(before, number)
    return wait_for(lambda: (now := deployment.get("/status").json())["controller_pid"] != before and now)


def pids(ranks, field="pid"):
    return [rank[field] for rank in ranks]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class ConfigFile:
    def __init__(self, folder, **settings):
        self.path, self.settings = folder / "config.yaml", {}
        self.edit(**settings)

    def edit(self, **changes):
        self.settings |= changes
        self.path.write_text(yaml.safe_dump(json.loads(json.dumps(self.settings, default=str))))


def install(root, version):
    """Puts a build of the package in `root`, in place of any earlier one.

    No module is ever missing, since a cache manager may still be importing after its rank is ready.
    """
    shutil.copytree(ROOT / "fastdeploy_dp", root / "fastdeploy_dp", copy_function=_swap, dirs_exist_ok=True)
    shutil.copy(ROOT / "launch.py", root)
    for earlier in root.glob("*.dist-info"):
        shutil.rmtree(earlier)
    (about := root / f"fastdeploy_dp-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: fastdeploy_dp\nVersion: {version}\n")
    return root


def _swap(source, target):
    os.replace(shutil.copy2(source, f"{target}.new"), target)


def releases_in(status):
    """Of the launcher, the API servers and the ranks."""
    parts = [status], status["api_servers"], status["ranks"]
    return [{each["version"].partition("+")[0] for each in part} for part in parts]


@contextmanager
def running_clients(count, answers):
    """Each client reads its own `answers()` until the block ends. Yields the list of all that they get."""
    stop, got = threading.Event(), []

    def client():
        with closing(answers()) as own:
            while not stop.is_set():
                got.append(next(own))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(count)]
        try:
            wait_for(lambda: got or any(each.done() for each in clients))
            yield got
        finally:
            stop.set()
        for finished in clients:
            finished.result()


def keep_alive_load(deployment, **body):
    """Three clients that each reuse one connection and never retry. Yields the texts that they have got."""
    body |= {"prompt": "Once", "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}

    def texts():
        with requests.Session() as session:
            session.trust_env, url = False, deployment.url + "/v1/completions"
            while True:
                answer = session.post(
                    url, json=body, headers=deployment.headers, stream=True, timeout=PATIENCE
                )
                yield Stream(answer).whole()[1]

    return running_clients(3, texts)


def change_everything_under_load(start, folder):
    """`start` takes flags and options, and returns a deployment that serves."""
    (keys := folder / "keys").write_text("team old-key\n")
    config = ConfigFile(folder, dp=2, api_key_file=keys, max_num_seqs=4)
    deployment = start("--config", config.path, root=install(folder / "installed", "1.0"))
    deployment.headers = bearer("old-key")
    engines = pids(deployment.ranks(), "engine_pid")
    with keep_alive_load(deployment, max_tokens=24, temperature=0) as texts:

        def serves_on():
            count = len(texts)
            return wait_for(lambda: len(texts) > count + 3)

        keys.write_text("team old-key\nteam new-key\n")
        assert "API keys added: team" in output_of(deployment, "reload")
        deployment.headers = bearer("new-key")
        serves_on()
        keys.write_text("team new-key\n")
        assert pids(succeeds(deployment, "reload"), "engine_pid") == engines
        assert deployment.get("/status", headers=bearer("old-key")).status_code == 401

        config.edit(max_num_seqs=3)
        assert "max_num_seqs: 4 -> 3" in output_of(deployment, "reload")
        assert not set(engines) & set(engines := pids(deployment.ranks(), "engine_pid"))

        install(folder / "installed", "2.0")
        assert "upgraded from 1.0+" in output_of(deployment, "upgrade")
        status = deployment.get("/status").json()
        assert releases_in(status) == [{"2.0"}, {"2.0"}, {"1.0"}]
        assert pids(status["ranks"], "engine_pid") == engines and deployment.process.poll() is None

        assert [rank["state"] for rank in succeeds(deployment, "disable", 0)] == ["disabled", "ready"]
        serves_on()
        first, second = succeeds(deployment, "enable", 0)
        assert first["state"] == "ready" and first["version"].startswith("2.0+")
        assert second["engine_pid"] == engines[1]
    assert deployment.metric("request_success_total", finished_reason="error") == 0
    folder = deployment.run_folder()
    assert output_of(deployment, "stop").startswith("stopped")
    assert not deployment.processes() and not folder.exists()  # though nobody has reaped the launcher
    assert deployment.wait_exit() == 0
    return texts

"""Runs the real coding agents, which `make test-agents` installs. Each of them dials out by default."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from harness.deployment import ROOT, processes_with

PROGRAMS = ROOT / "build/agents/node_modules/.bin"
NAMES = ("claude", "codex", "opencode")
_QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "DO_NOT_TRACK": "1",
}
_CODEX_QUIET = ["-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]
# Nobody is there to approve an edit, so each may edit the files of its folder without asking.
_COMMANDS = {
    "claude": ["claude", "--permission-mode", "acceptEdits", "--print"],
    "codex": ["codex", "exec", *_CODEX_QUIET, "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "opencode": ["opencode", "run"],
}
_FOLLOW_UP = {"claude": ["--continue"], "codex": ["resume", "--last"], "opencode": ["--continue"]}
_SETTINGS = {
    "claude": "claude.sh",
    "codex": ".codex/config.toml",
    "opencode": ".config/opencode/opencode.json",
}


class Agent:
    """It has an empty home but for the output of `connect`, and works in `folder`."""

    def __init__(self, name, deployment, scratch):
        self.name, self._home, self.folder = name, scratch / "home", scratch / "work"
        connected = deployment.command("connect", name)
        assert connected.returncode == 0 and "warning" not in connected.stderr, connected.stderr
        (settings := self._home / _SETTINGS[name]).parent.mkdir(parents=True)
        settings.write_text(connected.stdout)
        self.folder.mkdir()
        (temporary := scratch / "tmp").mkdir()
        path = os.pathsep.join([str(PROGRAMS), str(Path(shutil.which("node")).parent), os.defpath])
        key = {name: value for name, value in deployment.env.items() if name == "FD_DP_API_KEY"}
        self.env = {"HOME": str(self._home), "TMPDIR": str(temporary), "PATH": path, **_QUIET, **key}

    def run(self, task, *, follows_up=False, timeout=240):
        assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
        command = [*_COMMANDS[self.name], *(_FOLLOW_UP[self.name] if follows_up else []), task]
        if self.name == "claude":
            command = ["sh", "-c", '. ~/claude.sh && exec "$@"', "sh", *command]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": timeout}
        try:
            result = subprocess.run(command, cwd=self.folder, env=self.env, **options)
        finally:
            for process in processes_with("HOME", str(self._home)):
                with suppress(psutil.Error):
                    process.kill()
        print(result.stdout[-3000:], result.stderr[-3000:])
        return result

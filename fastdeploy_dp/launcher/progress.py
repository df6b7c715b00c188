"""Tells the terminal and systemd how the launcher is getting on."""

import json
import shlex

from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.parent_link import NotifySystemd, ParentLink, Print

PROGRESS_INTERVAL = 5.0
MAX_RANKS_LISTED = 8


class ProgressReporter:
    def __init__(self, parent: ParentLink, bound_host: str, stage: str) -> None:
        self._parent = parent
        self._bound_host = bound_host
        self._ready_ranks = 0
        self._next_report = 0.0
        self._stage = stage

    def follow(self, fleet: Fleet, now: float) -> None:
        """Call it after each tick."""
        stage = fleet.state.stage
        if self._stage == "starting" and (fleet.ready_ranks != self._ready_ranks or now >= self._next_report):
            self._notify_systemd(_extend_timeout(6 * PROGRESS_INTERVAL))
            self._ready_ranks, self._next_report = fleet.ready_ranks, now + PROGRESS_INTERVAL
            if fleet.members and not fleet.state.is_stopping:
                self._parent.log(_overview(fleet))
        if stage != self._stage and stage == "draining":
            self._notify_systemd("STOPPING=1", _extend_timeout(fleet.state.cfg.drain_timeout + 30))
        elif stage != self._stage and fleet.state.is_stopping:
            self._notify_systemd("STOPPING=1")
        self._stage = stage

    def announce_serving(self, fleet: Fleet) -> None:
        models, credentials = fleet.state.models.values(), fleet.state.credentials
        ready = {member.model for member in fleet.members if member.state == "ready"}
        names = [model.names[0] for model in models if model.key in ready or not ready]
        name = ", ".join(names)
        if not fleet.state.node.api_ports:
            self._print(f"\nServing {name} through the head at {fleet.state.cfg.head}\n")
        else:
            ports = dict.fromkeys(fleet.state.node.api_ports)
            urls = [base_url(self._bound_host, port, tls=bool(credentials.pem)) for port in ports]
            self._print(_banner(names, fleet.ready_ranks, urls, has_key=bool(credentials.key_names)))
        self._notify_systemd("READY=1", f"STATUS=serving {name}")

    def _print(self, text: str) -> None:
        self._parent.send(Print(text))

    def _notify_systemd(self, *assignments: str) -> None:
        self._parent.send(NotifySystemd(list(assignments)))


def _overview(fleet: Fleet) -> str:
    """Each rank's own phases are in its log. This line has all of them together."""
    late = [
        f"rank {member.rank}: {member.phase or member.last_error or member.state}"
        for member in fleet.members
        if member.state != "ready"
    ]
    return "; ".join([f"{fleet.ready_ranks} of {len(fleet.members)} ranks ready", *late[:MAX_RANKS_LISTED]])


def _banner(names: list[str], ranks: int, urls: list[str], *, has_key: bool) -> str:
    body = {"model": names[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $FD_DP_API_KEY"' if has_key else ""
    return (
        f"\nServing {', '.join(names)} with {ranks} rank{'s' * (ranks != 1)} at {' '.join(urls)}\n\n"
        f"curl --noproxy '*' {shlex.quote(urls[0] + '/v1/chat/completions')}{key} "
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}\n"
    )


def _extend_timeout(seconds: float) -> str:
    return f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}"

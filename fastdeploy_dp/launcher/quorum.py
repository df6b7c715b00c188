"""Whether enough ranks are ready to begin serving."""

import time

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.launcher.fleet import Fleet


def has_quorum(cfg: Config, fleet: Fleet, *, joined: bool) -> bool:
    """Raises StartupError or ConfigError once that is out of reach."""
    own = len(fleet.ranks)
    total = own * cfg.nnodes
    needed = min(cfg.min_ready_ranks or total, total)
    if joined:  # it must suppose that all other nodes do well
        total, needed = own, max(needed - (total - own), 1)

    failed = [group for group in fleet.groups if group.start_failure]
    hopeful = total - sum(len(group.ranks) for group in failed)
    if hopeful < needed and (failure := failed[0].start_failure):
        raise error_from(failure.exit_code, failure.summary + failure.log_tail, StartupError)

    vacancies = fleet.roster.vacancies.values() if cfg.nnodes > 1 else ()
    overdue = [v.member for v in vacancies if time.monotonic() - v.heard > cfg.startup_timeout]
    if hopeful - len(overdue) < needed:
        raise StartupError(
            f"after {cfg.startup_timeout:g} s (--startup-timeout), rank {overdue[0].rank} "
            f"{overdue[0].last_error}; start that node, or serve without it with --min-ready-ranks"
        )
    planned = (member for member in fleet.members if joined or cfg.own_ranks or member.rank < total)
    return sum(member.state == "ready" for member in planned) >= needed

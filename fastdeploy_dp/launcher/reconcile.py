"""The pure function that decides what the launcher does next."""

from fastdeploy_dp.launcher.actions import Action
from fastdeploy_dp.launcher.admin.operations import reconcile_operations
from fastdeploy_dp.launcher.cluster.head import reconcile_workers
from fastdeploy_dp.launcher.cluster.worker import reconcile_head_contact
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.lifecycle import reconcile_stage
from fastdeploy_dp.launcher.local.api_server import reconcile_api_servers
from fastdeploy_dp.launcher.local.group import reconcile_groups
from fastdeploy_dp.launcher.models import reconcile_models
from fastdeploy_dp.launcher.state import Desired, Observed

# Facts first, then plans: an operation must not act on a rank whose death has yet to be noticed.
_PARTS = (
    reconcile_workers,
    reconcile_head_contact,
    reconcile_api_servers,
    reconcile_groups,
    reconcile_stage,
    reconcile_models,
    reconcile_operations,
)


def reconcile(desired: Desired, observed: Observed, now: float) -> list[Action]:
    """The next actions that bring the observed state closer to the desired one; none if it has to wait.

    It returns the actions of the first part that has any. The caller applies them and calls again, so no
    part decides on a state that another is about to change.
    """
    fleet = Fleet(desired, observed)
    for part in _PARTS:
        if actions := list(part(fleet, now)):
            return actions
    return []

"""What the dispatcher needs from a model's backend, which alone knows how to talk to that model's ranks."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.messages import Abort, FromRank

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher


class Backend(ABC):
    """There is one for each version of a model, so a rolling restart to a new model has two."""

    def __init__(self, dispatcher: "Dispatcher", cfg: Config, model: int = 0) -> None:
        self.dispatcher = dispatcher
        self.cfg = cfg  # the model's
        self.model = model  # its key
        self.pool = RankPool(cfg.routing, dispatcher.counters, dispatcher.own_rank)

    def reconfigure(self, cfg: Config) -> None:
        if cfg.routing != self.cfg.routing:
            self.pool.set_routing(cfg.routing)
        self.cfg = cfg

    @abstractmethod
    def start(self, job: Job, ranks: RanksByRole) -> bool:
        """Chooses a rank, has the dispatcher `assign` the job to it, and sends it. False if it must wait."""

    @abstractmethod
    def on_message(self, link: RankLink, message: FromRank) -> None:
        """Passes a rank's output on to its jobs."""

    @abstractmethod
    def send_probe(self, link: RankLink, key: int) -> None:
        """Sends a tiny request. Its end must be reported to `dispatcher.probes`."""

    def abort(self, job: Job, link: RankLink) -> None:
        link.channel.send(Abort(job.key))

    def on_attempt_lost(self, job: Job, link: RankLink) -> None:
        """The job's rank has gone. By default, it continues on another."""
        self.dispatcher.retry(job, "token_ids")

    def is_using(self, link: RankLink) -> bool:
        """Whether the rank still holds anything of ours, so that a drain must wait."""
        return bool(link.jobs)

    # Notifications that a backend may ignore.

    def on_membership(self, membership: Membership) -> None:
        return

    def on_connected(self, link: RankLink) -> None:
        """The connection is new, so the rank knows nothing that it was told before."""
        return

    def on_disconnected(self, link: RankLink) -> None:
        """Called before the rank's jobs are moved."""
        return

    def on_attempt_ended(self, job: Job) -> None:
        return

    def on_job_ended(self, job: Job) -> None:
        return

    def tick(self, now: float) -> None:
        return

"""Does the launcher's preparations for a rank that a program starts by itself, with no launcher."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from fastdeploy_dp.cache_sizes import with_cache_sizes
from fastdeploy_dp.checkpoint.download import HubAccess, fetch_for_engine, fetch_model
from fastdeploy_dp.checkpoint.tensor_file import files_identity, model_identity
from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.config.plan import RankPlan, make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import load_config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.launch import Reservations, needs_model, with_free_ports, with_resolved_paths
from fastdeploy_dp.external.settings import translate_config
from fastdeploy_dp.host import check_paddle, free_memory, survey
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE


class StandaloneStart:
    """Raises ConfigError if the settings are impossible, or have no such rank."""

    def __init__(self, cfg: Config, local_rank: int) -> None:
        if cfg.models:
            raise ConfigError("a `models` list needs a launcher; give this rank the settings of one model")
        if cfg.engine == AUTO_ENGINE:  # only the built-in engine takes the token ids that a program sends
            cfg = replace(cfg, engine=BUILTIN_ENGINE)
        cfg, notes = translate_config(cfg)
        for note in notes:
            logging.getLogger(__name__).warning("%s", note)
        ranks = make_plan(cfg, survey(accelerators=cfg.device != "cpu")).ranks
        if not 0 <= local_rank < len(ranks):
            raise ConfigError(f"there is no local rank {local_rank}: this node has {len(ranks)}; raise dp")
        self.plan: RankPlan = ranks[local_rank]
        self._cfg = cfg
        self._ranks_on_node = len(ranks)

    def needs_ready_signal(self) -> bool:
        """Whether the program must have created the signal, in order to wait for several ranks."""
        if self._ranks_on_node == 1 or self._cfg.multi_api_server:
            return False
        return not load_config({}, os.environ).multi_api_server

    def prepare(self, resources: ExitStack) -> RankLaunchSpec:
        """Fetches the model, and chooses ports or cache sizes. Raises ConfigError or StartupError."""
        cfg, plan, version = self._external(resources) if self._cfg.is_external else self._builtin()
        return RankLaunchSpec(PROTOCOL_VERSION, cfg, plan, "", version, 0, joined=False, group=(plan,))

    def _builtin(self) -> tuple[Config, RankPlan, str]:
        check_paddle()
        model = fetch_model(self._cfg.model, self._cfg.revision)
        cfg = replace(self._cfg, model=str(model))
        cfg = with_cache_sizes(cfg, model, self.plan.device, self._ranks_on_node, free_memory())
        return cfg, self.plan, model_identity(model)

    def _external(self, resources: ExitStack) -> tuple[Config, RankPlan, str]:
        cfg = self._cfg
        if (cfg.spreads_experts and self.plan.group_size > 1) or self.plan.nodes > 1:
            raise ConfigError(
                "ranks that compute together need a launcher; start them with `fastdeploy-dp serve`"
            )
        hub = HubAccess.of(cfg.download_dir, cfg.engine_options)
        model = fetch_for_engine(cfg.engine, cfg.model, cfg.revision, hub) if needs_model(cfg) else Path()
        (plan,) = with_free_ports(cfg, [self.plan], resources.enter_context(closing(Reservations())))
        return with_resolved_paths(cfg, model), plan, files_identity(model, cfg.model)

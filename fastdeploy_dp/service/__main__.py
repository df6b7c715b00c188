"""The entry point of a rank that a launcher starts. The launch spec arrives on standard input."""

import logging
import os
import sys

from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.errors import EngineKilled, PortTaken, UserError
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.protocol import LauncherConnection
from fastdeploy_dp.procs.logs import log_to_launcher
from fastdeploy_dp.service.expert_service import ExpertService, run_until_signalled

log_to_launcher()
launcher = LauncherConnection()
spec = launcher.read_launch_spec(RankLaunchSpec)
exit_code = 0
try:
    service = ExpertService(
        spec.cfg,
        spec.plan.local_rank,
        launch_spec=spec,
        report=launcher.send,
        launcher_socket=launcher.socket,
    )
    run_until_signalled(service, spec.suffix)
except UserError as error:
    causes = isinstance(error, PortTaken), isinstance(error, EngineKilled)
    launcher.send(Failed(str(error), error.exit_code, *causes))
    sys.exit(error.exit_code)
except Exception as error:
    logging.exception("the rank failed")
    launcher.send(Failed(f"{type(error).__name__}: {error}"))
    exit_code = 1
logging.shutdown()
os._exit(exit_code)  # a normal exit takes half a second if Paddle is loaded, and there is nothing to save

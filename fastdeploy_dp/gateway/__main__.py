"""An API server's process, as the launcher starts it."""

import gc
import os

import uvloop

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec
from fastdeploy_dp.ipc.protocol import LauncherConnection
from fastdeploy_dp.procs.logs import log_to_launcher

# In the library's own thread pool, a short prompt would queue behind a huge one.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
log_to_launcher()
launcher = LauncherConnection()
launch_spec = launcher.read_launch_spec(ApiServerLaunchSpec)

# The import makes a great many objects that stay for good, and each garbage collection would walk them all.
gc.disable()
from fastdeploy_dp.gateway.server import serve  # noqa: E402

gc.freeze()
gc.enable()
uvloop.run(serve(launch_spec, launcher.socket))

"""The entry point of the launcher that `LauncherProcess` starts.

python -m fastdeploy_dp.platforms.launcher_child PARENT_PID ERROR_FD < CONFIG_JSON

If it fails, it writes its message to the descriptor ERROR_FD.
"""

import ctypes
import os
import signal
import sys
from dataclasses import replace

import msgspec

from fastdeploy_dp.config.credentials import is_loopback
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, UserError
from fastdeploy_dp.host import survey
from fastdeploy_dp.launcher import start

_PR_SET_PDEATHSIG = 1

# Die with the parent; the keepers then kill everything else. This uses a parent-death signal, because the
# parent's forked children would hold a lifeline pipe open.
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
if os.getppid() != int(sys.argv[1]):
    sys.exit(1)  # the parent died before the signal was set up
signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block SIGINT, and a child inherits that
try:
    cfg = msgspec.json.decode(sys.stdin.buffer.read(), type=Config)
    if cfg.api_key_file and not cfg.api_key:
        raise ConfigError(
            "this program is itself a client of the deployment, so give it a key in FD_DP_API_KEY"
        )
    if cfg.ssl_certfile:
        if not is_loopback(cfg.host):
            raise ConfigError(
                f"only `serve` and `sagemaker` use TLS, so {cfg.host} would be served without it; "
                "use one of those, or listen on 127.0.0.1"
            )
        cfg = replace(cfg, ssl_certfile=None, ssl_keyfile=None, ssl_ca_certs=None, ssl_cert_reqs=0)
    host = survey(accelerators=cfg.may_use_accelerators)
    plan = make_plan(cfg, host)
    if plan.notice:
        print(f"warning: {plan.notice}", file=sys.stderr)
    start.serve(cfg, host, plan)
except UserError as error:
    os.write(int(sys.argv[2]), str(error).encode(errors="replace"))
    sys.exit(error.exit_code)

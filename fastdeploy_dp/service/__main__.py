"""A rank's process, as the launcher starts it."""

import logging
import os
import sys

import msgspec

from fastdeploy_dp.config.orders import RankOrders
from fastdeploy_dp.errors import UserError
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.uplink import Uplink
from fastdeploy_dp.service.expert_service import start_data_parallel_service

logging.basicConfig(format="%(message)s")
logging.getLogger("fastdeploy_dp").setLevel(logging.INFO)
uplink = Uplink()
orders = msgspec.json.decode(sys.stdin.buffer.read(), type=RankOrders)
try:
    start_data_parallel_service(
        orders.cfg, orders.plan.local_rank, orders.suffix, orders=orders, report=uplink.send
    )
except UserError as error:
    uplink.send(Failed(str(error), error.exit_code))
    sys.exit(error.exit_code)
except Exception as error:
    logging.exception("the rank failed")
    uplink.send(Failed(f"{type(error).__name__}: {error}"))
    os._exit(1)
os._exit(0)  # Paddle takes half a second to unload, and has nothing to save

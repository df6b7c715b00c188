"""An API server's process, as the launcher starts it."""

import logging
import os
import socket
import sys

import msgspec
import uvloop

from fastdeploy_dp.config.orders import ApiServerOrders
from fastdeploy_dp.gateway.server import serve

# In the library's own thread pool, a short prompt would queue behind a huge one.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
logging.basicConfig(format="%(message)s")
logging.getLogger("fastdeploy_dp").setLevel(logging.INFO)
orders = msgspec.json.decode(sys.stdin.buffer.read(), type=ApiServerOrders)
uvloop.run(serve(orders, socket.socket(fileno=int(sys.argv[1]))))

"""An `api_extension` with which a test decides when a client counts as stalled. At first, none does."""

import math

from fastdeploy_dp.gateway import body


def add_routes(app, gateway):
    body.PROGRESS_INTERVAL = math.inf

    @app.get("/stall-limit/{seconds}")
    async def set_limit(seconds: float):
        body.PROGRESS_INTERVAL = seconds

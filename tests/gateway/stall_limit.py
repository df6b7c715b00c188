"""An `api_extension` with which a test decides when a client counts as stalled. At first, none does."""

import math

from fastdeploy_dp.gateway import body_budget


def add_routes(app, gateway):
    body_budget.PROGRESS_INTERVAL = math.inf

    @app.get("/stall-limit/{seconds}")
    async def set_limit(seconds: float):
        body_budget.PROGRESS_INTERVAL = seconds

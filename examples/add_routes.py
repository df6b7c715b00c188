"""Adds a route to every API server.

PYTHONPATH=examples FD_DP_API_EXTENSION=add_routes:add_routes fastdeploy-dp serve
"""

from fastapi import Request

from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.body import parse_object, read_body


def add_routes(app, gateway):
    app.state.open_paths.add("/about")  # served without a key
    stages = []
    gateway.watchers.append(lambda membership: stages.append(membership.stage))

    @app.post("/about")
    async def about(request: Request):
        body = parse_object(await read_body(request, gateway.cfg.max_body_bytes))
        if "model" not in body:
            raise bad_field("model", "is required")
        gateway.check_serving()
        gateway.check_name(body["model"])
        if not gateway.dispatcher.links:
            raise ApiError(503, "no rank is ready")
        return json_response(
            {
                "names": gateway.names,
                "tasks": sorted(gateway.tasks),
                "max_model_len": gateway.max_model_len,
                "ranks": {member.rank: member.state for member in gateway.membership.members},
                "connected": sorted(gateway.dispatcher.links),
                "stage": stages[-1],
            }
        )

    @app.middleware("http")
    async def prefer_rank(request: Request, call_next):
        if (rank := request.headers.get("x-rank", "")).isdecimal():
            request.state.wanted_rank = int(rank)
        return await call_next(request)

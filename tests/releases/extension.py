"""An `api_extension` as it could be written for release 52418e5. Later releases must run it unchanged."""

from fastapi import Request

from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import INLINE_BODY_BYTES, Gateway


def add_routes(app, gateway: Gateway):
    app.state.open_paths.add("/about")
    stages = []
    gateway.watchers.append(lambda membership: stages.append(membership.stage))

    @app.post("/about")
    async def about(request: Request):
        body = parse_object(await read_body(request, min(gateway.cfg.max_body_bytes, INLINE_BODY_BYTES)))
        if "model" not in body:
            raise bad_field("model", "is required")
        gateway.check_serving()
        gateway.check_name(body["model"])
        if not gateway.dispatcher.links:
            raise ApiError(503, "no rank is ready")
        return json_response(
            {
                "names": gateway.names,
                "first_name": gateway.membership.names[0],
                "tasks": sorted(gateway.tasks),
                "max_model_len": gateway.max_model_len,
                "ranks": {member.rank: member.state for member in gateway.membership.members},
                "connected": sorted(gateway.dispatcher.links),
                "last_stage": stages[-1],
            }
        )

    @app.middleware("http")
    async def prefer_rank(request: Request, call_next):
        if rank := request.headers.get("x-rank"):
            request.state.wanted_rank = int(rank)
        return await call_next(request)

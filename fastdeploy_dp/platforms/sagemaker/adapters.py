"""SageMaker's LoRA adapter routes. They forward to our vLLM-style routes, which act on every rank."""

from types import SimpleNamespace

import msgspec
from fastapi import FastAPI, Request, Response

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.ipc.proxy import LOAD_ADAPTER, UNLOAD_ADAPTER
from fastdeploy_dp.platforms.sagemaker import standards
from fastdeploy_dp.platforms.sagemaker.forward import ForwardedResponse


def add_adapter_routes(app: FastAPI, gateway: Gateway) -> None:
    async def call(route: str, fields: SimpleNamespace, request: Request) -> Response:
        if not gateway.cfg.is_external:
            raise ApiError(400, "the built-in engine has no adapters; use --engine vllm with --enable-lora")
        return await ForwardedResponse(route, msgspec.json.encode(vars(fields))).collect(request)

    async def load(fields: SimpleNamespace, request: Request) -> Response:
        return await call(LOAD_ADAPTER, fields, request)

    async def unload(fields: SimpleNamespace, request: Request) -> Response:
        return await call(UNLOAD_ADAPTER, fields, request)

    # The standards package validates the request, renames its fields, and formats the response.
    names = {"lora_name": "body.name", "lora_path": "body.src"}
    register = standards.register_load_adapter_handler(names)(load)
    unregister = standards.register_unload_adapter_handler({"lora_name": "path_params.adapter_name"})(unload)

    async def register_within_limits(request: Request) -> Response:
        """Reads the body first, because the package has no size limit and fails on invalid UTF-8."""
        body = await read_body(request, gateway.cfg.max_body_bytes)
        request._body = msgspec.json.encode(
            parse_object(body) if body.strip() else dict(request.query_params)
        )
        response: Response = await register(request)
        return response

    app.add_route("/adapters", register_within_limits, ["POST"])
    app.add_route("/adapters/{adapter_name:path}", unregister, ["DELETE"])

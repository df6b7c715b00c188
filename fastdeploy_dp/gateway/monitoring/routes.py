"""The routes that show how the deployment is doing."""

from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.monitoring.events import EventLog
from fastdeploy_dp.gateway.monitoring.metrics import DeploymentMetrics
from fastdeploy_dp.gateway.monitoring.page import page_response
from fastdeploy_dp.gateway.monitoring.status import status


def add_monitoring_routes(app: FastAPI, gateway: Gateway) -> None:
    registry = CollectorRegistry()
    registry.register(DeploymentMetrics(gateway))
    events = EventLog(gateway.membership)
    gateway.watchers.append(events.follow)
    app.state.open_paths.add("/")  # it holds no data, and asks for the key itself

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def show_page() -> Response:
        return page_response()

    @app.get("/status")
    async def show_status() -> Response:
        return json_response(status(gateway, events))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

"""The routes that show how the deployment is doing."""

import logging

from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.monitoring.engine_metrics import engine_metrics
from fastdeploy_dp.gateway.monitoring.metrics import DeploymentMetrics
from fastdeploy_dp.gateway.monitoring.page import page_response
from fastdeploy_dp.gateway.monitoring.status import status

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

log = logging.getLogger(__name__)


def add_monitoring_routes(app: FastAPI, gateway: Gateway) -> None:
    registry = CollectorRegistry()
    registry.register(DeploymentMetrics(gateway))
    app.state.open_paths.add("/")  # it holds no data, and asks for the key itself

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def show_page() -> Response:
        return page_response()

    @app.get("/status")
    async def show_status() -> Response:
        return json_response(status(gateway))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=_PROMETHEUS_TEXT)

    @app.get("/metrics/engines")
    async def metrics_of_engines() -> Response:
        return Response(await engine_metrics(gateway), media_type=_PROMETHEUS_TEXT)


def keep_tracing(gateway: Gateway) -> None:
    """Gives the gateway a tracer for as long as the settings name an endpoint."""
    endpoint = None

    def follow() -> None:
        nonlocal endpoint
        if endpoint == gateway.cfg.otlp_traces_endpoint:
            return
        if gateway.tracer:
            gateway.tracer.begin_closing()
        gateway.tracer, endpoint = None, gateway.cfg.otlp_traces_endpoint
        if endpoint:
            try:
                from fastdeploy_dp.gateway.monitoring.tracing import RequestTracer

                gateway.tracer = RequestTracer(endpoint)
            except ImportError:  # the endpoint may be meant only for an external engine
                log.warning(
                    "warning: no spans are sent; in the project's folder, run `pip install '.[otel]'`"
                )

    follow()
    gateway.watchers.append(lambda _: follow())

"""The routes that show how the deployment is doing."""

import base64
import hashlib
import logging
import re
from functools import cache
from importlib.resources import files

from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest
from starlette.responses import HTMLResponse

from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.monitoring.metrics import DeploymentMetrics, engine_metrics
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


@cache
def _page() -> tuple[str, str]:
    html = (files("fastdeploy_dp.gateway.monitoring") / "page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, f"{policy}; frame-ancestors 'none'"


def page_response() -> Response:
    """The status page, under a policy that lets it run only its own code and reach only this server."""
    html, policy = _page()
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})

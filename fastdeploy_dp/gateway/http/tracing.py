"""OpenTelemetry spans: one for each request, and one below it for each attempt on a rank.

Only an API server with --otlp-traces-endpoint imports this module. It needs the `otel` extra.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.types import Scope

from fastdeploy_dp.gateway.http.request import RequestRecord

MAX_ATTEMPT_SPANS = 64  # of one request, which may have thousands of choices
FLUSH_TIMEOUT = 1.0
# OpenTelemetry's own names for fields of the log line. The others get our prefix.
_STANDARD_NAMES = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}
_HEADERS = (b"traceparent", b"tracestate")
_PROPAGATOR = TraceContextTextMapPropagator()


class RequestTracer:
    """Spans are sent from a thread, through a bounded queue, so a receiver that is down delays no request."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "fastdeploy_dp"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("fastdeploy_dp")

    def begin(self, record: RequestRecord, scope: Scope) -> Callable[[], None]:
        """Returns the function that ends the span. An external engine gets this span as its parent."""
        headers = {
            name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in _HEADERS
        }
        span = self._tracer.start_span(record.method, _PROPAGATOR.extract(headers), SpanKind.SERVER)
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        others = [(name, value) for name, value in scope["headers"] if name not in _HEADERS]
        scope["headers"] = [
            *others,
            *((name.encode(), value.encode("latin-1")) for name, value in headers.items()),
        ]
        return lambda: self._end(span, record, has_route="endpoint" in scope and not scope.get("path_params"))

    def _end(self, span: Span, record: RequestRecord, *, has_route: bool) -> None:
        fields, epoch_ns = record.fields(time.monotonic()), time.time_ns() - time.monotonic_ns()
        if has_route:  # any other path would give a name that no other span has
            span.update_name(f"{record.method} {record.path}")
        for name, value in fields.items():
            if value not in (None, []):
                span.set_attribute(_STANDARD_NAMES.get(name, f"fastdeploy_dp.{name}"), value)
        if record.outcome in ("failed", "cut"):
            span.set_status(StatusCode.ERROR, fields["error"])
        if record.first_token_at:
            span.add_event("first token", timestamp=epoch_ns + int(record.first_token_at * 1e9))
        for attempt in record.attempts[:MAX_ATTEMPT_SPANS]:
            child = self._tracer.start_span(
                "attempt",
                set_span_in_context(span),
                attributes={"fastdeploy_dp.rank": attempt.rank},
                start_time=epoch_ns + int(attempt.began * 1e9),
            )
            if attempt.failure:
                child.set_status(StatusCode.ERROR, attempt.failure)
            child.end(epoch_ns + int(attempt.ended * 1e9))
        span.end()

    def begin_closing(self) -> threading.Thread:
        """Sends the last spans in a thread that cannot hold up the exit."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        return thread

    async def close(self) -> None:
        await asyncio.to_thread(self.begin_closing().join, FLUSH_TIMEOUT)


def _exporter(endpoint: str) -> SpanExporter:
    """vLLM gets the same endpoint, so the same variable chooses the protocol. Without it, the URL does."""
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    usual = "grpc" if url.scheme == "grpc" or url.netloc.endswith(":4317") else "http/protobuf"
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", usual) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    scheme = "https" if url.scheme == "https" else "http"
    return over_http.OTLPSpanExporter(
        url._replace(scheme=scheme, path=url.path.rstrip("/") or "/v1/traces").geturl()
    )

"""Spans, as a receiver gets them over each of OTLP's two transports."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness.deployment import wait_for
from tests.operating import BODY, ConfigFile, output_of

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
ERROR = 2


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            s for each in request.resource_spans for scope in each.scope_spans for s in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    over_grpc = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, over_grpc)
    receiver.grpc_url = f"grpc://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        receiver.http_url = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever).start()
        yield receiver
        over_http.shutdown()
    over_grpc.stop(0)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def has_loaded_the_sdk(deployment):
    return "opentelemetry.sdk" in deployment.output


def test_spans_continue_the_clients_trace_and_show_each_attempt(launch, receiver, tmp_path):
    config = ConfigFile(tmp_path, dp=2)
    deployment = launch(
        "--config", config.path, env={"PYTHONPROFILEIMPORTTIME": "1", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    )
    assert deployment.complete().ok and not has_loaded_the_sdk(deployment)

    config.edit(otlp_traces_endpoint=receiver.http_url)
    output_of(deployment, "reload")
    deployment.set_fault("hold", 5)
    deployment.headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    stream = deployment.stream(**BODY).read_tokens(5)
    deployment.kill_rank(stream.rank)
    deployment.clear_fault("hold")
    stream.whole()
    lost, resumed, whole = wait_for(lambda: len(receiver.spans) == 3 and receiver.spans)
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE} and has_loaded_the_sdk(deployment)
    assert (whole.name, whole.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    assert attributes(whole)["gen_ai.usage.output_tokens"] == 40 and whole.status.code != ERROR
    assert [attributes(span)["fastdeploy_dp.rank"] for span in (lost, resumed)] == [
        stream.rank,
        1 - stream.rank,
    ]
    assert lost.parent_span_id == whole.span_id and lost.status.code == ERROR != resumed.status.code
    assert (
        whole.start_time_unix_nano
        < lost.end_time_unix_nano
        <= resumed.start_time_unix_nano
        < whole.end_time_unix_nano
    )

    config.edit(otlp_traces_endpoint=receiver.grpc_url)
    output_of(deployment, "reload")
    deployment.complete(top_p=7)
    assert attributes(wait_for(lambda: receiver.spans[3:])[0])["fastdeploy_dp.outcome"] == "refused"

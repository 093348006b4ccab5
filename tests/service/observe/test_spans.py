"""OpenTelemetry's spans of hosted requests, as a collector gets them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from collector import Collector, new_trace
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import InvalidRequest
from kvtide_service.tracing import tracing_from_environment
from serving import prompt

PHASES = "kvtide.wait", "kvtide.prefill", "kvtide.decode"


def test_each_request_of_a_multiplexed_stream_joins_its_own_callers_trace(client_of, collector):
    ann, traces = client_of("ann"), [new_trace(sampled=False), new_trace(), new_trace()]
    for length, trace in enumerate(traces, 40):
        ann.generate(prompt(7100 + length, length), 3, trace=trace.headers)
    for length, trace in enumerate(traces[1:], 41):
        spans = collector.wait_for(trace.id, "kvtide.request", *PHASES)
        request, (wait, prefill, decode) = spans["kvtide.request"], map(spans.get, PHASES)
        assert (request.parent, request.service, request.failed) == (trace.span_id, "kvtide", False)
        assert {wait.parent, prefill.parent, decode.parent} == {request.id}
        assert request.start_ns == wait.start_ns <= wait.end_ns == prefill.start_ns
        assert prefill.start_ns <= prefill.end_ns == decode.start_ns <= decode.end_ns == request.end_ns
        shown = [
            request.attributes[f"kvtide.{name}"] for name in ("tenant", "prompt_tokens", "missed_tokens.never_seen")
        ]
        assert shown == ["ann", length, length]
    assert traces[0].id not in {span.trace_id for span in collector.spans}


def test_the_client_names_the_current_span_by_itself(client_of, collector):
    ann = client_of("ann")
    with TracerProvider().get_tracer("caller").start_as_current_span("turn") as span:
        ann.release(ann.admit([1], 1))
        with pytest.raises(InvalidRequest):
            ann.generate([], 1)
    context = span.get_span_context()
    spans = collector.wait_for(f"{context.trace_id:032x}", "kvtide.lease", "kvtide.request")
    assert spans["kvtide.lease"].parent == spans["kvtide.request"].parent == f"{context.span_id:016x}"
    assert (spans["kvtide.lease"].failed, spans["kvtide.request"].failed) == (False, True)


def test_a_plain_call_has_its_trace_in_its_metadata_and_a_malformed_one_fails_nothing(channel, secrets, collector):
    trace, request = new_trace(), pb.GenerateRequest(prompt=pb.Prompt(token_ids=[1]), max_new_tokens=1)
    for headers in {"traceparent": "00-1"}, {"traceparent": "0" * 4000}, trace.headers:
        events = CoordinatorStub(channel).Generate(request, metadata=[*secrets.header("ann"), *headers.items()])
        assert list(events)[-1].summary.request_id
    assert collector.wait_for(trace.id, "kvtide.request")["kvtide.request"].parent == trace.span_id


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(f"OTEL_{name}", value) for name, value in values.items()]


def test_by_default_nothing_of_opentelemetry_is_even_loaded(environment):
    code = (
        "import sys; from kvtide_service import tracing; from kvtide_service.client import requests;"
        "assert not tracing.tracing_from_environment('kvtide') and not requests.trace(None);"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("off", [{"SDK_DISABLED": "True"}, {"TRACES_EXPORTER": "none"}])
def test_the_standard_variables_turn_it_off(environment, collector, off):
    environment(EXPORTER_OTLP_ENDPOINT=collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"], **off)
    assert tracing_from_environment("kvtide") is None


def test_a_variable_that_cannot_be_followed_is_named_and_ignored(environment, collector, monkeypatch, caplog):
    environment(TRACES_EXPORTER="otpl")
    assert tracing_from_environment("kvtide") is None and "OTEL_TRACES_EXPORTER" in caplog.text
    endpoint, trace = collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"], new_trace()
    environment(TRACES_EXPORTER="otpl, OTLP", EXPORTER_OTLP_PROTOCOL="http/json", EXPORTER_OTLP_ENDPOINT=endpoint)
    with closing(tracing_from_environment("kvtide")) as tracing:
        assert "PROTOCOL=http/json is ignored" in caplog.text
        caplog.clear()
        tracing.start("span", trace.headers | {"tracestate": "not a state"}).end()
    assert collector.wait_for(trace.id, "span")["span"].parent == trace.span_id and not caplog.text
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert tracing_from_environment("kvtide") is None and "kvtide[otel]" in caplog.text


def test_spans_go_over_grpc_too_under_the_name_that_the_variables_give(environment):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            collector.add(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    environment(EXPORTER_OTLP_ENDPOINT=endpoint, EXPORTER_OTLP_PROTOCOL="gRPC", SERVICE_NAME="cache")
    server.start()
    with closing(tracing_from_environment("kvtide")) as tracing:
        tracing.start("span", {}).end()
    server.stop(None)
    assert [(span.name, span.service) for span in collector.spans] == [("span", "cache")]

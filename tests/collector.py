"""A collector of OpenTelemetry's spans on loopback, which takes OTLP over HTTP."""

import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from serving import until


def new_trace(sampled=True):
    trace_id, span_id = secrets.token_hex(16), secrets.token_hex(8)
    return SimpleNamespace(
        id=trace_id, span_id=span_id, headers={"traceparent": f"00-{trace_id}-{span_id}-0{sampled:d}"}
    )


def _values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Collector:
    def __init__(self):
        self.spans = []

    def add(self, request):
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self.spans.append(
                    SimpleNamespace(
                        name=span.name,
                        service=_values(resource.resource.attributes)["service.name"],
                        trace_id=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        start_ns=span.start_time_unix_nano,
                        end_ns=span.end_time_unix_nano,
                        failed=span.status.code == span.status.STATUS_CODE_ERROR,
                        attributes=_values(span.attributes),
                    )
                )

    def wait_for(self, trace_id, *names):
        """Return a trace's spans by name, once it has these."""

        def spans():
            by_name = {span.name: span for span in self.spans if span.trace_id == trace_id}
            return by_name.keys() >= set(names) and by_name

        return until(spans)


@contextmanager
def collecting():
    """Its `variables` have a process export only the traces that a caller has begun."""
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.add(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()

"""OpenTelemetry's spans, for the service and the gateway. It is an extra, which is loaded only if it is on."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvtide_service import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

TRACE_HEADERS = "traceparent", "tracestate"
MAX_HEADER_CHARS = 512  # W3C's limit. A longer one is dropped
TURN_ON = "OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # by protocol

TraceContext = dict[str, str]  # some of the TRACE_HEADERS


def trace_context(headers: Mapping[str, Any]) -> TraceContext:
    """Return those of these headers that name the caller's trace. One that is malformed fails no request."""
    values = ((name, headers.get(name)) for name in TRACE_HEADERS)
    return {name: value for name, value in values if value and len(value) <= MAX_HEADER_CHARS and value.isprintable()}


class Tracing:
    """Spans are exported in a thread. When the collector does not keep up, they are dropped."""

    def __init__(self, provider: "TracerProvider") -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api = trace
        self._provider = provider
        self._tracer = provider.get_tracer("kvtide", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, parent: TraceContext, start_ns: int | None = None) -> "Span":
        """Start the span of a request, in its caller's trace or in a new one."""
        context = self._propagator.extract(parent)
        return self._tracer.start_span(name, context, self._api.SpanKind.SERVER, start_time=start_ns)

    def add_child(self, parent: "Span", name: str, start_ns: int, end_ns: int) -> None:
        self._tracer.start_span(name, self._api.set_span_in_context(parent), start_time=start_ns).end(end_ns)

    def context_of(self, span: "Span") -> TraceContext:
        """Return the headers by which another process joins this span."""
        headers: TraceContext = {}
        self._propagator.inject(headers, self._api.set_span_in_context(span))
        return headers

    def set_error(self, span: "Span", cause: str) -> None:
        span.set_status(self._api.StatusCode.ERROR, cause)

    def close(self) -> None:
        """Export the last spans."""
        self._provider.shutdown()


def tracing_from_environment(service_name: str) -> Tracing | None:
    """Return None unless a variable names an exporter or its endpoint. The SDK alone would export to localhost."""
    names = [name.strip() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")]
    disabled = "none" in names or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not any(map(os.environ.get, TURN_ON)):
        return None
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:  # a cluster may give these variables to all its pods
        log.warning("OpenTelemetry's variables are set, but there will be no spans. Install kvtide[otel].")
        return None
    ours = Resource.create({"service.name": service_name, "service.version": __version__})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    exporters = {name: exporter for name in names if (exporter := _exporter(name))}
    if not exporters:
        return None
    for exporter in exporters.values():
        provider.add_span_processor(BatchSpanProcessor(exporter))
    # It would warn of each malformed tracestate, and so let any caller flood the log.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    log.info("spans are exported by %s", ", ".join(exporters))
    return Tracing(provider)


def _exporter(name: str) -> "SpanExporter | None":
    """Return the exporter of this name. OpenTelemetry's specification says to warn of unknown values, not to fail."""
    from importlib.metadata import entry_points

    if name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        name = OTLP_EXPORTERS[next(filter(None, map(_protocol_in, variables)), "http/protobuf")]
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    log.warning("no exporter of spans is called %r. Install kvtide[otel], or change OTEL_TRACES_EXPORTER.", name)
    return None


def _protocol_in(variable: str) -> str:
    """Return the OTLP protocol that a variable names, or "" if it is unset or not supported."""
    protocol = os.environ.get(variable, "").strip().lower()
    if protocol and protocol not in OTLP_EXPORTERS:
        log.warning("%s=%s is ignored: it should be %s.", variable, protocol, " or ".join(OTLP_EXPORTERS))
        return ""
    return protocol

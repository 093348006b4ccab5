"""The optional readers of requests' records: the tenants' metrics, and spans."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from kvtide_service.coordinator.observe.spans import export_spans
from kvtide_service.coordinator.observe.tenant_metrics import TenantMetrics
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.tracing import tracing_from_environment


@contextmanager
def reading_records(runtime: Runtime) -> Iterator[None]:
    history = runtime.request_log.history
    with ExitStack() as stack:
        if runtime.settings.tenant_metrics:
            metrics = TenantMetrics(runtime)
            runtime.request_log.registry.register(metrics)
            history.readers.append(metrics.count)
        if tracing := tracing_from_environment("kvtide"):
            stack.callback(tracing.close)
            history.readers.append(partial(export_spans, tracing))
            runtime.exports_spans = True
        stack.callback(history.flush)
        yield

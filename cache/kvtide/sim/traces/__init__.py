"""Request traces, in the formats that docs/traces.md lists."""

from kvtide.sim.traces.reading import Trace, load_trace, read_trace
from kvtide.sim.traces.request import Prefix, TraceRequest

__all__ = ["Prefix", "Trace", "TraceRequest", "load_trace", "read_trace"]

"""Request traces, in the formats that docs/traces.md lists."""

from kvtide.sim.traces.conversations import Selection
from kvtide.sim.traces.reading import Trace, load_trace, read_trace
from kvtide.sim.traces.request import TraceBlocks, TraceRequest

__all__ = ["Selection", "Trace", "TraceBlocks", "TraceRequest", "load_trace", "read_trace"]

"""The coordinator's CPU time for a request's record, and for the operator's calls while many requests are open."""

import argparse
import asyncio
import time

import numpy as np
from tables import arguments_for, print_table

from kvtide.core.coordinator.request_state import RequestState, Timing
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.request import new_request
from kvtide.layout.groups import Group, Layout
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.records import RecordMethods
from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.observe.records import final_record
from kvtide_service.coordinator.observe.tenant_metrics import TenantMetrics
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import MAX_LISTED
from kvtide_service.settings.config import Settings

FULL = {"open": 16_000, "repeats": 200_000}
TOY = {"open": 300, "repeats": 100}
LAYOUT = Layout((Group("full", (0,), 1, 64),), 32, "bf16", 1 << 15, 1 << 30)
OPERATOR = Caller("operator", None)


def with_waiting_requests(count):
    """Return a coordinator whose one rank never answers, with this many requests of one tenant."""
    runtime = Runtime(Settings.load({"engine": "none", "max_queue": count}), {"operator": 1, "ann": 1})
    model, stream = runtime.core.serve("model", Footprint(LAYOUT)), ResponseStream()
    runtime.core.add_rank(model, 0, 1, "node", 1 << 15)
    for number in range(count):
        call, scope = Call(stream, "ann", request_id=f"request-{number}"), Scope("ann")
        tokens = np.full(256, number, np.uint32)
        request = new_request(next(runtime.core.handles), tokens, 64, runtime.core.epochs.root(scope), 32, reuse=True)
        runtime.submit(call, RequestState(request, call.arrival_s, scope=scope), model)
    return runtime


async def record(arguments):
    """Each row repeats what the coordinator does for a request that starts at its first offer."""
    runtime = with_waiting_requests(1)
    (call,) = runtime.calls.by_handle.values()
    history, metrics, summary = runtime.request_log.history, TenantMetrics(runtime), pb.Summary()

    def note_waits():
        timing = Timing(cause="queue")
        timing.wait_for("rank", 1.0)
        timing.wait_for(None, 2.0)
        timing.started_s = call.first_token_s = call.arrival_s
        call.entry.timing = timing

    def keep():
        runtime.calls.cancelled.forget(call.name)
        history.add(final_record(call, summary, time.monotonic()))

    def count():
        metrics.count(history.records[-1], history.records[-1].facts())

    rows = [("part", "µs a request")]
    for name, part in ("its waits", note_waits), ("its record", keep), ("--tenant-metrics, if it is on", count):
        began_s = time.thread_time()
        for _ in range(arguments.repeats):
            part()
        rows.append((name, f"{(time.thread_time() - began_s) / arguments.repeats * 1e6:.1f}"))
    return rows


async def calls(arguments):
    methods = RecordMethods(with_waiting_requests(arguments.open))
    await asyncio.sleep(0)  # for the first poll
    rows = [(f"with {arguments.open:,} open", "requests", "ms")]
    for name, method, request in (
        ("list 50", methods.ListRequests, pb.RequestFilter(limit=50)),
        ("list all", methods.ListRequests, pb.RequestFilter(limit=MAX_LISTED)),
        ("explain one", methods.Explain, pb.ExplainRequest(request_id="request-200")),
        ("cancel one", methods.Cancel, pb.CancelRequest(request_id="request-200")),
        ("cancel all", methods.Cancel, pb.CancelRequest(all=True, tenant="ann")),
    ):
        began_s = time.thread_time()
        answer = await method(request, OPERATOR)
        spent_s = time.thread_time() - began_s
        count = answer.cancelled if method == methods.Cancel else len(answer.requests)
        rows.append((name, f"{count:,}", f"{spent_s * 1e3:.1f}"))
    return rows


if __name__ == "__main__":
    tables = {"record": record, "calls": calls}
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), tables, FULL, TOY)
    for name in arguments.tables:
        print_table(name, asyncio.run(tables[name](arguments)))

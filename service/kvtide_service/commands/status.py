"""kvtide status"""

from typing import Any

import grpc
from google.protobuf.message import Message

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import Unavailable, error_for
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import out, plain, print_json, size, table

SHOWN_WAITS = 10
STATES = ("free", "cached", "held", "in flight")


def status(address: str, *, as_json: bool) -> None:
    try:
        with Client(address) as client:
            answer = client.status(timeout=10)
    except Unavailable:
        raise error_for(
            grpc.StatusCode.UNAVAILABLE, f"nothing answers at {address}. Is `kvtide serve` running?"
        ) from None
    if as_json:
        print_json(_plain_data(answer))
        return
    out.print(plain(f"{answer.model}, {answer.policy}: {'ready' if answer.ready else 'not ready'}"), end="\n\n")
    ranks = ((rank.rank, rank.running, rank.suspended, rank.leases, *_sizes(rank.device)) for rank in answer.ranks)
    out.print(table(("rank", "running", "suspended", "leases", *STATES), ranks), "")
    nodes = (
        (node.node[:8], size(node.host_budget.bytes), node.host_budget.bound_by, *_sizes(node.host))
        for node in answer.nodes
    )
    out.print(table(("node", "budget", "bound by", *STATES), nodes), "")
    out.print(f"{len(answer.waiting):,} waiting")
    waits = [(wait.request_id, f"{wait.waited_s:.1f} s", wait.explanation) for wait in answer.waiting[:SHOWN_WAITS]]
    if waits:
        out.print(table(("request", "waited", "because"), waits, (0, 2)))


def _sizes(usage: pb.Usage) -> list[str]:
    return [size(count) for count in (usage.free, usage.cached, usage.held, usage.in_flight)]


def _plain_data(value: Any) -> object:
    """Protobuf's own JSON would leave out zeros, and write 64-bit numbers as strings."""
    if isinstance(value, Message):
        return {field.name: _plain_data(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if hasattr(value, "items"):
        return dict(sorted(value.items()))
    return value if isinstance(value, str | int | float) else [_plain_data(item) for item in value]

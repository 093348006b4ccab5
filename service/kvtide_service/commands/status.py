"""`kvtide status` and `kvtide top`."""

import time
from collections import Counter
from typing import Annotated, Any

import typer
from google.protobuf.message import Message
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import DeadlineExceeded, Unavailable
from kvtide_service.client.results import Cached
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import (
    WAITS_FOR,
    estimates,
    hits,
    misses,
    out,
    plain,
    print_facts,
    print_json,
    print_unbroken,
    size,
    table,
)
from kvtide_service.settings.flags import JsonFlag

SHOWN_WAITS = 10
SHOWN_STALL_S = 2
STATES = ("free", "cached", "in use", "copying")
BAR_CELLS = 20
LEGEND = "# in use   > copying   + cached   . free"


def status(client: Client, as_json: JsonFlag = False) -> None:
    """Show a running service's ranks, memory, hit rate and queue."""
    answer = client.status(timeout=10)
    if as_json:
        print_json(_plain_data(answer))
        return
    out.print(headline(answer), "")
    if any(model.versions or model.HasField("ages_out_in_s") for model in answer.models):  # behind connectors
        out.print(models(answer), "")
    ranks = (
        (rank.rank, rank.running, rank.suspended, rank.leases, *_sizes(rank.device), rank.weights)
        for rank in answer.ranks
    )
    print_unbroken(table(("rank", "running", "suspended", "leases", *STATES, "weights"), ranks))
    out.print()
    for rank in answer.ranks:
        if rank.unavailable:
            out.print(plain(f"rank {rank.rank} gets no requests: {rank.unavailable}"))
    nodes = ((node.node[:8], size(node.host_budget.bytes), *_sizes(node.host)) for node in answer.nodes)
    out.print(table(("node", "host budget", *STATES), nodes), "")
    for node in answer.nodes:
        out.print(plain(f"node {node.node[:8]}: {node.host_budget.explanation}"))
        if node.disk.total:
            out.print(plain(f"node {node.node[:8]}: {size(node.disk.cached)} of {size(node.disk.total)} of disk used"))
    if store := answer.store.url and answer.store:
        out.print(plain(f"store: {store.pages:,} pages, {size(store.size_bytes)}, at {store.url}"))
    for name in [*(node.node for node in answer.nodes if node.draining), *answer.drained_nodes]:
        out.print(plain(f"node {name[:8]}: {'drained' if name in answer.drained_nodes else 'draining'}"))
    if unsalted := answer.counters["requests_without_lease_salt"]:
        out.print(
            f"{unsalted:,} requests reached an engine without a tenant's cache_salt. They count as the operator's."
        )
    if failed := answer.counters["ended_failed"]:
        out.print(f"{failed:,} requests have failed on a rank. The log has their causes.")
    cache = answer.cache
    print_facts(
        {
            "hit rate": f"{cache.hit_rate:.1%} of prompt tokens, with {cache.eviction} eviction",
            "hits": hits({tier: cache.hit_tokens[tier] for tier in Cached._fields}),
            "misses": misses(cache.missed_tokens),
            "estimated hit rate": estimates({one.size_ratio: one.hit_rate for one in cache.estimates}),
        }
    )
    out.print()
    out.print(waiting(answer))


def headline(answer: pb.StatusResponse) -> Text:
    stall = f", but no progress for {answer.stalled_s:.0f} s" if answer.stalled_s >= SHOWN_STALL_S else ""
    model = answer.model or (f"{len(answer.models)} models" if answer.models else "no engine has connected yet")
    lines = [f"{model} (policy {answer.policy}): {'ready' if answer.ready else 'not ready'}{stall}"]
    lines[0] += f", kvtide {answer.version}" if answer.version else ""
    lines += [f"failed: {fault.part.replace('_', ' ')} {fault.name[:8]}: {fault.cause}" for fault in answer.faults]
    return Text("\n".join(map(plain, lines)))


def models(answer: pb.StatusResponse) -> Group:
    rows = []
    lines = []
    for model in answer.models:
        rows.append((model.name, model.ranks, model.waiting, size(model.host_bytes), f"{model.cache.hit_rate:.1%}"))
        if model.HasField("ages_out_in_s"):
            lines.append(f"{model.name} has no engine, and will be removed in {model.ages_out_in_s:.0f} s")
        for version in model.versions:
            shape = f"context {version.max_seq_len:,}, blocks of {version.block_size}, {size(version.bytes_per_token)}"
            ranks = (
                f"on rank {', '.join(map(str, version.ranks))}" if version.ranks else "uses the cache but is not a rank"
            )
            lines.append(f"{model.name}, weights {version.weights} ({shape} per token) {ranks}")
    grid = table(("model", "ranks", "waiting", "host memory", "hit rate"), rows)
    return Group(grid, Text("\n".join(map(plain, lines))))


def waiting(answer: pb.StatusResponse) -> Group:
    causes = Counter(wait.cause for wait in answer.waiting).most_common()
    counts = ", ".join(f"{count:,} for {WAITS_FOR.get(cause, cause)}" for cause, count in causes)
    summary = Text(plain(f"{len(answer.waiting):,} waiting: {counts}" if causes else "No requests are waiting."))
    longest = sorted(answer.waiting, key=lambda wait: -wait.waited_s) if len(answer.models) > 1 else answer.waiting
    waits = [(w.request_id, w.tenant, f"{w.waited_s:.1f} s", w.explanation) for w in longest[:SHOWN_WAITS]]
    if not waits:
        return Group(summary)
    return Group(summary, table(("request", "tenant", "waited", "reason"), waits, (0, 1, 3)))


def _sizes(usage: pb.Usage) -> list[str]:
    return [size(count) for count in (usage.free, usage.cached, usage.held, usage.in_flight)]


def _plain_data(value: Any) -> object:
    """Convert a message for JSON. Protobuf's own conversion leaves out zeros, and makes strings of 64-bit numbers."""
    if isinstance(value, Message):
        data = {field.name: _plain_data(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
        optional = (field.name for field in value.DESCRIPTOR.fields if field.containing_oneof)
        return data | {name: None for name in optional if not value.HasField(name)}
    if hasattr(value, "items"):
        return dict(sorted(value.items()))
    return value if isinstance(value, str | int | float) else [_plain_data(item) for item in value]


def top(client: Client, interval: Annotated[float, typer.Option(help="Seconds between updates.")] = 1) -> None:
    """Show a running service's load live, until Ctrl-C. If the output is a pipe, print it once."""
    if not 0.1 <= interval <= 3600:
        raise InputError(f"--interval cannot be {interval:g}: it should be from 0.1 to 3600 seconds.")
    before = client.status(timeout=10)
    before_s = time.monotonic()
    with Live(frame(before, before, 1), console=out, screen=out.is_terminal, auto_refresh=False) as live:
        while True:
            time.sleep(interval)
            try:
                now = client.status(timeout=10)
                now_s = time.monotonic()
            except (Unavailable, DeadlineExceeded) as error:
                live.update(Text(plain(f"{client.address} does not answer: {error}")), refresh=True)
            else:
                live.update(frame(now, before, now_s - before_s), refresh=True)
                before = now
                before_s = now_s
            if not out.is_terminal:
                break
    out.print()


def frame(now: pb.StatusResponse, before: pb.StatusResponse, elapsed_s: float) -> RenderableType:
    earlier = {rank.incarnation: rank.counters for rank in before.ranks}

    def rate(rank: pb.RankStatus, name: str) -> int:
        return round((rank.counters[name] - earlier.get(rank.incarnation, Counter[str]())[name]) / elapsed_s)

    ranks = []
    for rank in now.ranks:
        name = rank.rank if rank.up else f"{rank.rank} (down)"
        rates = rate(rank, "generated_tokens"), size(rate(rank, "offload_bytes")), size(rate(rank, "onboard_bytes"))
        ranks.append((name, _bar(rank.device), rank.running, rank.suspended, *rates))
    nodes = []
    for node in now.nodes:
        sizes = map(size, (node.host_budget.bytes, node.committed_bytes, node.borrowed_bytes))
        nodes.append((node.node[:8], _bar(node.host), *sizes))
    return Group(
        *(headline(now), Text(LEGEND, style="dim"), ""),
        *(table(("rank", "pool", "running", "suspended", "tokens/s", "to host/s", "from host/s"), ranks, (0, 1)), ""),
        *(table(("node", "host tier", "budget", "allocated", "used beyond grants"), nodes, (0, 1)), ""),
        waiting(now),
    )


def _bar(usage: pb.Usage) -> str:
    bar = ""
    filled = 0
    for mark, count in ("#", usage.held), (">", usage.in_flight), ("+", usage.cached):
        filled += count
        bar = bar.ljust(round(BAR_CELLS * filled / max(1, usage.total)), mark)
    return bar.ljust(BAR_CELLS, ".")

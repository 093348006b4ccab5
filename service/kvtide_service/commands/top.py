"""kvtide top"""

import time
from collections import Counter
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import DeadlineExceeded, Unavailable
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import out, plain, size, table
from kvtide_service.commands.status import headline, waiting

BAR_CELLS = 20
LEGEND = "# held   > in flight   + cached   . free"


def top(client: Client, interval: Annotated[float, typer.Option(help="Seconds between frames.")] = 1) -> None:
    """Watch a running service's ranks, tiers and queue, until Ctrl-C. Into a pipe it prints one frame."""
    if not 0.1 <= interval <= 3600:
        raise InputError(f"--interval cannot be {interval:g}: it should be from 0.1 to 3600 seconds.")
    before, before_s = client.status(timeout=10), time.monotonic()
    with Live(frame(before, before, 1), console=out, screen=out.is_terminal, auto_refresh=False) as live:
        while True:
            time.sleep(interval)
            try:
                now, now_s = client.status(timeout=10), time.monotonic()
            except (Unavailable, DeadlineExceeded) as error:
                live.update(Text(plain(f"{client.address} does not answer: {error}")), refresh=True)
            else:
                live.update(frame(now, before, now_s - before_s), refresh=True)
                before, before_s = now, now_s
            if not out.is_terminal:
                break
    out.print()


def frame(now: pb.StatusResponse, before: pb.StatusResponse, elapsed_s: float) -> RenderableType:
    earlier = {rank.incarnation: rank.counters for rank in before.ranks}

    def rate(rank: pb.RankStatus, name: str) -> int:
        return round((rank.counters[name] - earlier.get(rank.incarnation, Counter[str]())[name]) / elapsed_s)

    ranks = (
        (
            *(rank.rank if rank.up else f"{rank.rank} silent", _bar(rank.device), rank.running, rank.suspended),
            *(rate(rank, "generated_tokens"), size(rate(rank, "offload_bytes")), size(rate(rank, "onboard_bytes"))),
        )
        for rank in now.ranks
    )
    nodes = (
        (
            node.node[:8],
            _bar(node.host),
            *map(size, (node.host_budget.bytes, node.committed_bytes, node.borrowed_bytes)),
        )
        for node in now.nodes
    )
    return Group(
        *(headline(now), Text(LEGEND, style="dim"), ""),
        *(table(("rank", "device", "running", "suspended", "tokens/s", "offload/s", "onboard/s"), ranks, (0, 1)), ""),
        *(table(("node", "host", "budget", "committed", "borrowed"), nodes, (0, 1)), ""),
        waiting(now),
    )


def _bar(usage: pb.Usage) -> str:
    bar, filled = "", 0
    for mark, count in ("#", usage.held), (">", usage.in_flight), ("+", usage.cached):
        filled += count
        bar = bar.ljust(round(BAR_CELLS * filled / max(1, usage.total)), mark)
    return bar.ljust(BAR_CELLS, ".")

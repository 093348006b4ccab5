"""The commands that manage nodes: `node`, `budget` and `drain`."""

import time
from typing import Annotated

import typer

from kvtide_service.client.sync import Client
from kvtide_service.commands import show
from kvtide_service.commands.show import out, plain
from kvtide_service.logs import LogFormat
from kvtide_service.settings.config import parse_size

WAIT_S = 10.0  # for memory to be released, so that `budget` prints the result
POLL_S = 0.1


def node(
    ip: Annotated[str, typer.Option(help="The IPv4 address at which the other nodes reach this one.")],
    join: Annotated[
        str | None, typer.Option(help="The Ray head to join, as HOST:6379. Without it, this node is the head.")
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(help="The format of the log.")] = "text",
) -> None:
    """Run a Ray node for `serve --engine none --ray-address`, with the token in RAY_AUTH_TOKEN."""
    from kvtide_service.ray_node import run_node

    run_node(ip, join, log_format)


def budget(
    client: Client,
    size: Annotated[str, typer.Argument(help="The new --host-size of each node, such as 40GiB.")],
    node: Annotated[str, typer.Option(help="Change only the node whose id starts with this.")] = "",
) -> None:
    """Change how much host memory a running service may use."""
    status = client.set_budget(parse_size("the budget", size), node=node)
    deadline = time.monotonic() + WAIT_S
    while any(one.committed_bytes > one.host_budget.bytes for one in status.nodes) and time.monotonic() < deadline:
        time.sleep(POLL_S)
        status = client.status()
    for one in status.nodes:
        committed = show.size(one.committed_bytes)
        out.print(plain(f"node {one.node[:8]}: {committed} allocated, {one.host_budget.explanation}"))


def drain(
    client: Client,
    node: Annotated[str, typer.Argument(help="The start of the node's id, as `kvtide status` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Start the node's ranks again.")] = False,
) -> None:
    """Move a running service's requests off a node, and stop its ranks. Returns once they have stopped."""
    status = client.drain(node, undo=undo)
    while not undo and any(one.node.startswith(node) and one.draining for one in status.nodes):
        time.sleep(POLL_S)
        status = client.status()
    out.print(plain(f"node {node} {'takes requests again' if undo else 'is drained'}"))

"""kvtide budget"""

import time

from kvtide_service.client.sync import Client
from kvtide_service.commands.show import out, plain, size

WAIT_S, POLL_S = 10.0, 0.1


def budget(client: Client, size_bytes: int, only: str) -> None:
    """Waits a little for the memory to go back, so that what it prints is the result."""
    status, deadline = client.set_budget(size_bytes, node=only), time.monotonic() + WAIT_S
    while any(node.committed_bytes > node.host_budget.bytes for node in status.nodes) and time.monotonic() < deadline:
        time.sleep(POLL_S)
        status = client.status()
    for node in status.nodes:
        out.print(
            plain(f"node {node.node[:8]}: {size(node.committed_bytes)} committed, {node.host_budget.explanation}")
        )

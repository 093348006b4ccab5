"""kvtide drain"""

import time

from kvtide_service.client.sync import Client
from kvtide_service.commands.show import out, plain

POLL_S = 0.2


def drain(client: Client, node: str, *, undo: bool) -> None:
    """Returns once the node has no ranks, so that a script can go on to stop it."""
    status = client.drain(node, undo=undo)
    while not undo and any(one.node.startswith(node) and one.draining for one in status.nodes):
        time.sleep(POLL_S)
        status = client.status()
    out.print(plain(f"node {node} {'takes requests again' if undo else 'is drained'}"))

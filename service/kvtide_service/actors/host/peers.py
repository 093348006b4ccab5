"""How a host tier is reached by its peers, and reaches them: by TCP, or by NIXL where both ends have it."""

import logging
import socket
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvtide.core.host.peer import FETCH_S
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide_service.net.page_stream import PageStream
from kvtide_service.net.stream import Endpoint, dial

if TYPE_CHECKING:
    from kvtide_service.net.nixl_agent import NixlAgent

log = logging.getLogger(__name__)

Transport = Literal["tcp", "nixl", "nixl_tcp"]
SERVE_S = 15.0  # for a peer that has called this tier to read its pages, or to send its next request


class PeerAddress(NamedTuple):
    address: tuple[str, int]
    secret: bytes
    nixl_port: int = 0  # for fetches by NIXL, under the same secret. 0 if the tier has no NIXL


def check_installed(transport: Transport) -> None:
    if transport != "tcp" and not find_spec("nixl_cu12"):
        raise InputError(f"--peer-transport {transport} needs NIXL. Run `pip install 'kvtide[nixl]'` on every node.")


class Peers:
    """`host` is the node's address. A node that has no RDMA device has no `agent`, and uses TCP."""

    def __init__(self, transport: Transport, arena: Arena, host: str) -> None:
        self.agent: NixlAgent | None = None
        if transport != "tcp":
            from kvtide_service.net import nixl_agent

            try:
                self.agent = nixl_agent.NixlAgent(arena, host if transport == "nixl_tcp" else None)
            except OSError as error:
                advice = "Check that the node has an RDMA device (ibv_devinfo), and that UCX_NET_DEVICES names it"
                log.error("the host tier fetches by TCP, as NIXL cannot start: %s. %s.", error, advice)

    def dial(self, address: Any) -> PageStream:
        """Connect to another tier, for one fetch. It blocks."""
        peer = PeerAddress(*address)
        by_nixl = bool(self.agent and peer.nixl_port)
        place = (peer.address[0], peer.nixl_port) if by_nixl else peer.address
        return self._stream(dial(Endpoint(place, peer.secret), FETCH_S)[0], FETCH_S, by_nixl=by_nixl)

    def accept(self, sock: socket.socket, *, by_nixl: bool) -> PageStream:
        """Take over the connection of a peer that has shown the secret."""
        return self._stream(sock.dup(), SERVE_S, by_nixl=by_nixl)

    def _stream(self, sock: socket.socket, timeout_s: float, *, by_nixl: bool) -> PageStream:
        if not (by_nixl and self.agent):
            return PageStream(sock, timeout_s)
        from kvtide_service.net.nixl_stream import NixlStream

        return NixlStream(sock, timeout_s, self.agent)

"""An ordered stream of messages between two of kvtide's processes, opened with a shared secret."""

import asyncio
import hmac
import logging
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from kvtide.errors import BadMessage
from kvtide_service.net import compatibility, wire
from kvtide_service.net.listeners import HANDSHAKE_S, accept_connections, family_of

log = logging.getLogger(__name__)

SECRET_BYTES = 32
WELCOME, REFUSAL = b"+", b"-"  # the answer to a secret. The cause follows a refusal, as text
REFUSAL_BYTES = 4096


class Endpoint(NamedTuple):
    address: tuple[str, int] | str  # TCP, or a unix socket: an abstract one, or for engines also a file
    secret: bytes


class RefusedError(ConnectionError):
    """The peer has said why it does not serve this process."""


def network_namespace() -> str:
    """Processes reach the same abstract sockets exactly if this is the same for them."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/net').stat().st_ino}"


def engine_endpoint(name: str) -> Endpoint:
    """Where engines find their host tier. The kernel decides who may call, so a greeting takes the secret's place."""
    return Endpoint(name if name.startswith("/") else f"\0{name}", compatibility.Greeting.ours().pack())


class Link(asyncio.Protocol):
    """`receive` is given the messages of each read together. If it raises BadMessage, the link ends.

    With `later_release`, the peer may send messages and fields that the connectors' protocol has gained since this
    release. They are left out.
    """

    def __init__(self, receive: Callable[[list[Any]], None], *, later_release: bool = False) -> None:
        self.receive = receive
        self.closed = asyncio.Event()
        self._decoder = wire.decoder(compatibility.MESSAGES if later_release else None)

    @classmethod
    async def over(cls, sock: socket.socket, receive: Callable[[list[Any]], None]) -> Self:
        link = cls(receive)
        await link.open(sock)
        return link

    async def open(self, sock: socket.socket, opened: Callable[[], None] = lambda: None) -> None:
        """`opened` is called once the link can send, and before it reads. It may read before this returns."""
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._opened = opened
        await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)

    def send(self, messages: Sequence[object]) -> None:
        if messages and not (self.closed.is_set() or self._transport.is_closing()):
            self._transport.write(b"".join(map(wire.encode, messages)))

    def close(self) -> None:
        self._transport.abort()

    def reject(self, why: str) -> None:
        """End the link because of what the peer has sent."""
        log.error("a link is closed because of a bad message: %s", why)
        self.close()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._opened()

    def data_received(self, data: bytes) -> None:
        try:
            if not self.closed.is_set() and (messages := self._decode(data)):
                self.receive(messages)
        except BadMessage as error:
            self.reject(str(error))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def _decode(self, data: bytes) -> list[Any]:
        try:
            self._decoder.feed(data)
            return [message for message in self._decoder if type(message) is not wire.Unknown]
        except Exception as error:  # bytes can fail in msgpack, in numpy, or in any message's constructor
            raise BadMessage(f"it cannot be decoded: {type(error).__name__}: {str(error)[:200]!r}") from None


async def accept(
    listener: socket.socket,
    secret: bytes,
    serve: Callable[[socket.socket], Awaitable[None]],
    fds: Sequence[int] = (),
) -> NoReturn:
    """Serve each peer that knows the secret, having passed it `fds`. A failure of `serve` is raised here."""

    async def handshake(sock: socket.socket) -> Awaitable[None] | None:
        if not hmac.compare_digest(await receive_secret(sock), secret):
            return None
        welcome(sock, fds)
        return serve(sock)

    await accept_connections(listener, handshake)


async def receive_secret(sock: socket.socket) -> bytes:
    """Return a new peer's first bytes: fewer than a secret has, if it hangs up."""
    _check_owner(sock, sock.getsockname())
    loop, said = asyncio.get_running_loop(), b""
    while len(said) < SECRET_BYTES and (more := await loop.sock_recv(sock, SECRET_BYTES - len(said))):
        said += more
    return said


def welcome(sock: socket.socket, fds: Sequence[int]) -> None:
    if fds:
        socket.send_fds(sock, [WELCOME], fds)
    else:
        sock.send(WELCOME)


def dial(endpoint: Endpoint, timeout_s: float | None = HANDSHAKE_S) -> tuple[socket.socket, list[int]]:
    """Connect, and return the socket with any file descriptor that the peer passed. Blocks; raises OSError."""
    sock = socket.socket(family_of(endpoint.address))
    try:
        sock.settimeout(timeout_s)
        sock.connect(endpoint.address)
        _check_owner(sock, sock.getpeername())
        sock.sendall(endpoint.secret)
        answer, fds, _, _ = socket.recv_fds(sock, 1, 1)
        if not answer:
            raise ConnectionRefusedError("the peer closed the connection")
        if answer == REFUSAL:
            raise RefusedError(sock.recv(REFUSAL_BYTES).decode(errors="replace"))
    except BaseException:
        sock.close()
        raise
    return sock, fds


def _check_owner(sock: socket.socket, listening_at: object) -> None:
    """An abstract socket has no permissions, so each end asks the kernel who the other is."""
    if isinstance(listening_at, bytes):  # a file's name is a str
        _, uid, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            raise PermissionError(f"the peer belongs to user {uid}")

import asyncio
import errno
import secrets
import socket
from contextlib import ExitStack, asynccontextmanager

import pytest

from kvtide_service.net import listeners
from kvtide_service.net.listeners import MAX_HANDSHAKES, listen
from kvtide_service.net.stream import SECRET_BYTES, Endpoint, accept, dial


@asynccontextmanager
async def accepting():
    async def serve(sock):
        sock.send(b"served")

    with listen(("127.0.0.1", 0)) as listener:
        endpoint = Endpoint(listener.getsockname(), secrets.token_bytes(SECRET_BYTES))
        task = asyncio.create_task(accept(listener, endpoint.secret, serve))
        yield endpoint
        assert not task.done()
        task.cancel()
        await asyncio.wait([task])


def greeting(endpoint):
    with dial(endpoint, 60)[0] as sock:
        return sock.recv(6)


def run(client):
    async def main():
        async with accepting() as endpoint:
            await asyncio.to_thread(client, endpoint)

    asyncio.run(main())


def test_only_the_secret_opens_a_link_even_if_it_comes_in_pieces():
    def client(endpoint):
        with pytest.raises(ConnectionRefusedError):
            greeting(endpoint._replace(secret=bytes(SECRET_BYTES)))
        with socket.create_connection(endpoint.address, 60) as sock:
            sock.sendall(endpoint.secret[:5])
            assert greeting(endpoint) == b"served"
            sock.sendall(endpoint.secret[5:])
            assert sock.recv(1) == b"+"

    run(client)


def test_a_peer_that_never_speaks_is_dropped(monkeypatch):
    def client(endpoint):
        with socket.create_connection(endpoint.address, 60) as sock:
            assert sock.recv(1) == b""

    monkeypatch.setattr(listeners, "HANDSHAKE_S", 0.05)
    run(client)


def test_a_flood_of_silent_peers_loses_its_oldest_and_keeps_nobody_out(monkeypatch):
    def client(endpoint):
        with ExitStack() as stack:
            flood = [
                stack.enter_context(socket.create_connection(endpoint.address, 60)) for _ in range(2 * MAX_HANDSHAKES)
            ]
            assert [sock.recv(1) for sock in flood[:MAX_HANDSHAKES]] == [b""] * MAX_HANDSHAKES
            assert greeting(endpoint) == b"served"

    monkeypatch.setattr(listeners, "HANDSHAKE_S", 600)
    run(client)


def test_running_out_of_file_descriptors_only_delays_a_peer(monkeypatch):
    failures, real = [OSError(errno.EMFILE, "Too many open files")] * 2, socket.socket.accept

    def accept_or_fail(listener):
        if failures:
            raise failures.pop()
        return real(listener)

    def client(endpoint):
        assert greeting(endpoint) == b"served"

    monkeypatch.setattr(socket.socket, "accept", accept_or_fail)
    run(client)
    assert not failures

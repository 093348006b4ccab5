"""The clients, against a server that accepts calls and never answers."""

import asyncio
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorServicer, add_CoordinatorServicer_to_server
from kvtide_service import AsyncClient, Cancelled, Client, DeadlineExceeded, KVTideError


@pytest.fixture
def address():
    class Silent(CoordinatorServicer):
        def Multiplex(self, requests, context):
            over.wait()
            return iter(())

        def Admit(self, request, context):
            return pb.Lease(expires_in_s=context.time_remaining())

    over, server = threading.Event(), grpc.server(ThreadPoolExecutor())
    add_CoordinatorServicer_to_server(Silent(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    over.set()
    server.stop(None)


def test_a_timeout_holds_without_the_services_help(address):
    async def main():
        async with AsyncClient(address) as client:
            await client.generate([1], timeout=0.01)

    with pytest.raises(DeadlineExceeded):
        asyncio.run(main())
    with Client(address) as client, pytest.raises(DeadlineExceeded) as raised:
        client.generate([1], timeout=0.01)
    assert pickle.loads(pickle.dumps(raised.value)).code == grpc.StatusCode.DEADLINE_EXCEEDED
    with pytest.raises(Cancelled):
        client.generate([1])


def test_a_unary_admit_has_the_timeout_as_its_deadline(address):
    with Client(address) as client:
        assert client.admit([1], 1, timeout=600).expires_in_s == pytest.approx(600, abs=100)


def test_a_call_to_loopback_goes_past_any_proxy(address, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in "no_proxy", "no_grpc_proxy":
            monkeypatch.delenv(name, raising=False)
        with Client(address, token="secret") as client, pytest.raises(KVTideError) as raised:
            client.status(timeout=10)
    assert raised.value.code == grpc.StatusCode.UNIMPLEMENTED

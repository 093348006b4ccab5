"""Malformed and excessive input at every method and socket, under a memory cap, beside a good client."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import grpc
import psutil
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.core.coordinator.cluster import MAX_WINDOW
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, InvalidRequest, Overloaded
from kvtide_service.client.errors import CODES
from kvtide_service.limits import MAX_ANONYMOUS_CALLS
from kvtide_service.net.listeners import MAX_HANDSHAKES
from serving import VOCAB, answer, prompt, until

QUEUE, POOL, HEADROOM = 200, 4096, 256 << 20
METHODS = [
    method
    for module in (pb, health_pb2, reflection_pb2)
    for method in module.DESCRIPTOR.services_by_name.values()[0].methods
    if method.full_name != "grpc.health.v1.Health.List"  # not served
]
# A request that happens to be valid runs until the short deadline, or finds its id taken.
HARMLESS = {
    *(StatusCode.OK, StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND),
    *(StatusCode.ALREADY_EXISTS, StatusCode.DEADLINE_EXCEEDED, StatusCode.FAILED_PRECONDITION),
}
examples = settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)


def edges(least, most):
    return st.integers(0, 20) | st.sampled_from([least, VOCAB, POOL, most])


SCALARS = {
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    Field.TYPE_INT32: edges(-(2**31), 2**31 - 1),
    Field.TYPE_INT64: edges(-(2**63), 2**63 - 1),
    Field.TYPE_UINT32: edges(0, 2**32 - 1),
    Field.TYPE_UINT64: edges(0, 2**64 - 1),
    Field.TYPE_STRING: st.text(max_size=8) | st.just("x" * 5000),
    Field.TYPE_BYTES: st.binary(max_size=9),
}
GOOD = {"prompt": pb.Prompt(token_ids=[1, 2, 3]), "max_new_tokens": 3}


def messages(descriptor):
    """Good messages, with any values in a few of their fields."""

    def values(field):
        one = messages(field.message_type) if field.message_type else SCALARS[field.type]
        return st.tuples(st.just(field.name), st.lists(one, max_size=4) if field.is_repeated else one)

    good = {name: value for name, value in GOOD.items() if name in descriptor.fields_by_name}
    changes = st.lists(
        st.one_of([values(field) for field in descriptor.fields]), max_size=3 if descriptor.fields else 0
    )
    return changes.map(lambda changed: GetMessageClass(descriptor)(**good | dict(changed)))


def payloads(descriptor):
    whole = messages(descriptor).map(lambda message: message.SerializeToString())
    spliced = st.builds(lambda data, at, junk: data[:at] + junk, whole, st.integers(0, 30), st.binary(max_size=6))
    return st.one_of(whole, spliced, st.binary(max_size=40))


def processes(served):
    status = served.client.status()
    return [psutil.Process(pid) for pid in (served.process.pid, *(p.pid for p in (*status.ranks, *status.nodes)))]


@pytest.fixture
def capped(secured):
    before = {process: process.rlimit(psutil.RLIMIT_DATA) for process in processes(secured)}
    for process, (_, hard) in before.items():
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + HEADROOM, hard))
    yield secured
    for process, limits in before.items():
        process.rlimit(psutil.RLIMIT_DATA, limits)


@pytest.fixture
def good_client(capped, client_of):
    """Ann gets right answers all through the test, on one stream."""
    ann, stop = client_of("ann"), threading.Event()

    def run():
        for seed in count():
            last, tokens = stop.wait(0.01), prompt(seed, 40)
            assert [token for event in ann.stream(tokens, 20) for token in event.tokens] == answer(tokens, 20)
            if last:
                return

    with ThreadPoolExecutor() as threads:
        running = threads.submit(run)
        yield ann
        stop.set()
        running.result()


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_malformed_messages_harm_nobody(secured, good_client, channel, secrets, method):
    call, header = (
        channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}"),
        secrets.header("operator"),
    )

    @examples
    @given(st.lists(payloads(method.input_type), min_size=1, max_size=3 if method.client_streaming else 1))
    def throw(sent):
        try:
            responses = call(iter(sent), metadata=header, timeout=1)
            for response in responses:
                if method.name == "Admit":
                    CoordinatorStub(channel).Release(
                        pb.LeaseId(lease_id=pb.Lease.FromString(response).lease_id), metadata=header
                    )
                elif method.name == "MultiplexLeases":
                    for one in pb.LeaseAnswers.FromString(response).answers:
                        assert CODES[one.code] in HARMLESS
                        CoordinatorStub(channel).Release(pb.LeaseId(lease_id=one.lease.lease_id), metadata=header)
                elif method.name == "Multiplex":
                    ends = pb.MultiplexResponse.FromString(response).ends
                    assert {end.code for end in ends} <= {code.value[0] for code in {*HARMLESS, StatusCode.CANCELLED}}
                elif method.name == "Watch":
                    responses.cancel()
                    break
        except grpc.RpcError as error:
            assert error.code() in HARMLESS

    throw()
    secured.client.set_budget(4 << 20)


def listening_sockets(served):
    """Those of the coordinator, the ranks and the host tier."""
    tcp = [c for p in processes(served) for c in p.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    unix = {c.laddr for p in processes(served) for c in p.net_connections("unix") if c.laddr.startswith("@kvtide-")}
    assert len(tcp) >= 5 and len(unix) == 1
    return [(socket.AF_INET, ("127.0.0.1", c.laddr.port)) for c in tcp] + [(socket.AF_UNIX, "\0" + unix.pop()[1:])]


def test_junk_and_floods_at_every_socket_harm_nobody(secured, good_client):
    targets, pids = listening_sockets(secured), [process.pid for process in processes(secured)]
    openings = [
        b"",
        b"GET /metrics HTTP/1.1\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01",
    ]

    def connect(family, address):
        sock = socket.socket(family)
        sock.connect(address)
        return sock

    @examples
    @given(st.sampled_from(openings), st.binary(max_size=100), st.sampled_from([1, 3000]))
    def throw(opening, junk, times):
        for target in targets:
            with connect(*target) as sock, suppress(ConnectionError):
                sock.sendall(opening + junk * times)

    throw()
    for target in targets:
        with ExitStack() as silent:
            for _ in range(MAX_HANDSHAKES + 20):
                silent.enter_context(connect(*target))
            assert secured.get("/livez") == "ok\n"
            assert good_client.generate([1], 3).tokens == answer([1], 3)
    assert [process.pid for process in processes(secured)] == pids


def test_a_message_past_the_limit_fails_alone(good_client):
    stream = good_client.stream([1], 10**7, shift_keep=0)
    next(stream)
    with pytest.raises(InvalidRequest, match="far longer"):
        good_client.generate([1] * (2 << 20), 1)
    with pytest.raises(InvalidRequest, match="far longer"):
        good_client.lookup([1] * (2 << 20))
    with pytest.raises(InvalidRequest, match="4,097 tokens do not fit the context of 4,096"):
        good_client.generate([1] * (POOL + 1), 1)
    for _ in range(50):
        next(stream)
    stream.close()


def test_strangers_watching_health_are_limited_and_block_no_check(secured, channel):
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
    watches = [watch(b"") for _ in range(MAX_ANONYMOUS_CALLS)]
    for call in watches:
        next(call)
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        next(watch(b""))
    secured.client.wait_ready(5)
    for call in watches:
        call.cancel()


@pytest.mark.parametrize(("length", "limit"), [(20, "--max-queue"), (POOL - 1, "--max-request-memory")])
def test_ten_times_the_queue_is_refused_with_flat_memory(capped, secrets, length, limit):
    coordinator, tokens = psutil.Process(capped.process.pid), prompt(0, length)

    async def main():
        async with AsyncClient(capped.address, **secrets.access("bob")) as client:
            waiting, resident = set(), []
            for _ in range(2):
                waiting |= {asyncio.create_task(client.generate(tokens, 1)) for _ in range(10 * QUEUE)}
                with pytest.raises(InvalidRequest):  # a stream is answered in order
                    await asyncio.create_task(client.generate([], 1))
                refused, waiting = await asyncio.wait(waiting, timeout=0.1)
                assert all(isinstance(task.exception(), Overloaded) for task in refused)
                assert all(limit in str(task.exception()) for task in refused)
                assert len(waiting) <= QUEUE + 2 * MAX_WINDOW  # an offer that is under way is not in the queue
                resident.append(coordinator.memory_info().rss)
            assert capped.get("/livez") == capped.get("/readyz") == "ok\n"
        await asyncio.gather(*waiting, return_exceptions=True)
        return resident

    leases, logged = [capped.client.admit([1], POOL - 1, ttl=120) for _ in range(2)], capped.log.count("request failed")
    resident = asyncio.run(main())
    # The larger prompts come to 100 MB a round, as the queue would hold them. The allocator alone moves by 10.
    assert resident[-1] - resident[0] < 32 << 20
    assert capped.log.count("request failed") - logged < 5 * QUEUE
    for lease in leases:
        capped.client.release(lease)
    until(lambda: not capped.metric("request_memory_bytes"))

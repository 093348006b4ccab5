"""Who may call what, and what one tenant can do to another."""

import asyncio
from contextlib import closing

import grpc
import pytest
from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, Cached, Client, Denied, InvalidRequest, NotFound, Range, Unavailable
from serving import answer, prompt, until

METHODS = pb.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name.keys()
PATHS = [f"/kvtide.v1.Coordinator/{name}" for name in METHODS]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


def code_of(channel, path, metadata):
    call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


@pytest.mark.parametrize("path", [*PATHS, REFLECTION])
def test_no_call_is_answered_without_a_known_token(channel, secrets, path):
    token = secrets.tokens["operator"]
    for header in (None, "", "Bearer", "Bearer ", token, f"Basic {token}", f"Bearer {token[:-1]}", f"Bearer {token}0"):
        metadata = [] if header is None else [("authorization", header)]
        assert code_of(channel, path, metadata) == StatusCode.UNAUTHENTICATED


class Intruder:
    """Bob's try at each method, on Ann's prompt, lease and requests. Every method must have one."""

    def __init__(self, ann, bob, stub, header, tokens, lease):
        self.ann, self.bob, self.stub, self.header, self.tokens, self.lease = ann, bob, stub, header, tokens, lease

    def Generate(self):
        request = pb.GenerateRequest(
            prompt=pb.Prompt(token_ids=self.tokens), max_new_tokens=2, request_id="running", resend=True
        )
        assert list(self.stub.Generate(request, metadata=self.header))[-1].summary.cached == pb.CachedTokens()
        request.lease_id = self.lease.id
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            list(self.stub.Generate(request, metadata=self.header))

    def Multiplex(self):
        assert self.bob.generate(self.tokens, 2, request_id="running").cached == Cached()
        with pytest.raises(NotFound):
            self.bob.generate(self.tokens, 2, lease=self.lease)
        list(self.stub.Multiplex(iter([pb.MultiplexRequest(cancel=range(9))]), metadata=self.header))

    def Admit(self):
        self.bob.release(lease := self.bob.admit(self.tokens, 2))
        assert lease.cached == Cached()
        assert abs(lease.id - self.lease.id) > 1 << 24

    def Renew(self):
        with pytest.raises(NotFound):
            self.bob.renew(self.lease)

    def Release(self):
        self.bob.release(self.lease, ends_session=True)

    def MultiplexLeases(self):
        hers = pb.LeaseId(lease_id=self.lease.id, end_session=self.lease.session)
        admit = pb.AdmitRequest(prompt=pb.Prompt(token_ids=self.tokens), max_new_tokens=2)
        calls = [{"call": 0, "renew": hers}, {"call": 1, "release": hers}, {"call": 2, "admit": admit}]
        responses = self.stub.MultiplexLeases(iter([pb.LeaseCalls(open=calls, cancel=[7])]), metadata=self.header)
        answers = {answer.call: answer for response in responses for answer in response.answers}
        assert [answers[call].code for call in range(3)] == [StatusCode.NOT_FOUND.value[0], 0, 0]
        assert answers[2].lease.cached == pb.CachedTokens()
        self.stub.Release(pb.LeaseId(lease_id=answers[2].lease.lease_id), metadata=self.header)

    def EndSession(self):
        self.bob.end_session(self.lease.session)

    def Suspend(self):
        with pytest.raises(NotFound):
            self.bob.suspend("running")

    def Resume(self):
        with pytest.raises(NotFound):
            self.bob.resume("paused")

    def Stop(self):
        with pytest.raises(NotFound):
            self.bob.stop("running")

    def ListRequests(self):
        assert self.bob.list_requests() == pb.RequestList()
        with pytest.raises(Denied, match="operator"):
            self.bob.list_requests(tenant="ann")

    def Explain(self):
        """An id of hers, open or ended, gets the answer of one that nobody has."""
        for request_id in "paused", self.lease.request_id, self.ann.generate([1], 1).request_id:
            with pytest.raises(NotFound):
                self.bob.explain(request_id)
        for tenant in "ann", "nobody":
            with pytest.raises(Denied, match="operator"):
                self.bob.explain("running", tenant=tenant)

    def Cancel(self):
        for request_id in "running", self.lease.request_id:
            with pytest.raises(NotFound):
                self.bob.cancel(request_id)
        with pytest.raises(Denied, match="operator"):
            self.bob.cancel("running", tenant="ann")
        with pytest.raises(Denied, match="operator"):
            self.bob.cancel_all("ann")
        assert self.bob.cancel_all("bob").cancelled == 0

    def WatchCancels(self):
        """He hears of his own cancelled leases, and not of hers."""
        hers, his = (client.admit([1], 1) for client in (self.ann, self.bob))
        self.ann.cancel(hers.request_id)
        self.bob.cancel(his.request_id)
        with closing(self.bob.watch_cancels()) as cancels:
            seen = []
            while his.id not in seen:
                seen += next(cancels).lease_ids
        assert hers.id not in seen

    def Lookup(self):
        assert {hit.cached for salt in (None, "ann") for hit in self.bob.lookup(self.tokens, salt=salt)} == {Cached()}

    def Prefetch(self):
        assert self.bob.prefetch(self.tokens).device_tokens == 0

    def Offload(self):
        assert self.bob.offload(self.tokens).moved_bytes == 0

    def Retain(self):
        """The answer is that for a prompt that nobody has sent."""
        assert [self.bob.retain(tokens, [Range(0, 0.1)]) for tokens in (self.tokens, prompt(999, 64))] == [4, 4]

    def Invalidate(self):
        self.bob.invalidate(salt="")
        self.bob.invalidate(adapter="")
        with pytest.raises(Denied, match="operator"):
            self.bob.invalidate(model=self.bob.describe().model)
        with pytest.raises(Denied, match="operator"):
            self.bob.invalidate(everything=True)

    def Export(self):
        assert [(part.header.prompt.packed_tokens, part.data) for part in self.bob.export_kv(self.tokens)] == [
            (b"", b"")
        ]

    def Import(self):
        """What he brings lands in his own cache, even if it is an export of hers."""
        self.ann.generate(other := prompt(998, 32), 1)
        parts = list(self.ann.export_kv(other))
        assert self.bob.import_kv(parts) == 32
        assert [client.lookup(other)[0].cached.device for client in (self.ann, self.bob)] == [32, 0]

    def Drain(self):
        with pytest.raises(Denied, match="operator"):
            self.bob.drain("a")

    def Watch(self):
        with pytest.raises(Denied, match="operator"):
            next(self.bob.watch())

    def Describe(self):
        assert [field.name for field, _ in self.bob.describe().ListFields()] == [
            *("model", "vocab_size", "max_seq_len", "block_size", "tokenizer"),
            *("tokenizer_source", "served_name", "hosted", "tenant", "max_request_tokens"),
        ]
        assert self.bob.describe().tenant == "bob"

    def ListModels(self):
        assert self.bob.list_models() == [self.bob.describe()]

    def Status(self):
        with pytest.raises(Denied, match="operator"):
            self.bob.status()

    def SetBudget(self):
        with pytest.raises(Denied, match="operator"):
            self.bob.set_budget(0)


@pytest.mark.parametrize(("seed", "method"), list(enumerate(METHODS)))
def test_a_tenant_cannot_see_hit_alter_or_cancel_what_is_anothers(secured, client_of, channel, secrets, seed, method):
    ann, tokens = client_of("ann"), prompt(seed, 64)
    ann.generate(tokens, 2)
    lease = ann.admit([1], 9, ttl=60, session="hers")
    streams = [ann.stream([1], 10**7, shift_keep=0, request_id=name) for name in ("running", "paused")]
    for stream in streams:
        next(stream)
    ann.suspend("paused")

    def anns_state():
        status = secured.client.status()
        waits = [(wait.tenant, wait.request_id, wait.cause) for wait in status.waiting]
        counts = sum(rank.running for rank in status.ranks), sum(rank.leases for rank in status.ranks)
        return waits, counts, status.nodes[0].host_budget.bytes

    expected = [("ann", "paused", "paused")], (1, 1), 4 << 20
    until(lambda: anns_state() == expected)
    getattr(Intruder(ann, client_of("bob"), CoordinatorStub(channel), secrets.header("bob"), tokens, lease), method)()
    until(lambda: anns_state() == expected)
    assert ann.renew(lease).id == lease.id
    assert ann.lookup(tokens)[0].cached.total == 64
    with pytest.raises(InvalidRequest, match="has this id"):
        ann.generate([1], 1, request_id="running")
    ann.release(lease)
    for stream in streams:
        stream.close()


def test_the_operator_generates_as_a_tenant_of_its_own(secured, client_of):
    client_of("ann").generate(tokens := prompt(50, 64), 2)
    assert [secured.client.generate(tokens, 2).cached.total > 0 for _ in range(2)] == [False, True]


def test_the_async_client_waits_and_generates_with_a_tenants_token(secured, secrets):
    async def main():
        async with AsyncClient(secured.address, **secrets.access("ann")) as client:
            await client.wait_ready()
            with pytest.raises(Denied):
                await client.set_budget(0)
            with pytest.raises(InvalidRequest, match="far longer"):
                await client.generate([1] * (2 << 20), 1)
            return (await client.generate([1, 2], 5)).tokens

    assert asyncio.run(main()) == answer([1, 2], 5)


def test_a_wrong_token_is_denied_though_health_needs_none(secured, secrets):
    with Client(secured.address, **secrets.access("ann") | {"token": "wrong"}) as client:
        client.wait_ready()
        with pytest.raises(Denied, match="does not know"):
            client.generate([1], 1)


@pytest.mark.parametrize("lacking", [("tls_cert", "tls_key"), ("tls_ca",), ("tls_ca", "tls_cert", "tls_key")])
def test_a_token_is_not_enough_without_mutual_tls(secured, secrets, lacking):
    with (
        Client(secured.address, **secrets.access("ann") | dict.fromkeys(lacking)) as client,
        pytest.raises(Unavailable),
    ):
        client.describe()

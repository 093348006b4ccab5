"""The coordinator's and the client's handling of logprobs, where the test decides when a message is read."""

import asyncio

import numpy as np
import pytest
from grpc import StatusCode

from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.rank import Output
from kvtide.engines.checking import expected_logprobs
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.calls import Calls
from kvtide_service.client.requests import generate_request
from kvtide_service.client.tokenizer import KnownTokenizer
from kvtide_service.coordinator.api.requests import RequestMethods, _response
from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net.wire import RankHello
from kvtide_service.settings.config import Settings
from serving import VOCAB, logprobs, small_model
from simulated import LAYOUT


class Rig:
    """A client's calls and a coordinator, with the test in place of the network and of the rank."""

    def __init__(self, folder, memory, *, gives_logprobs=True):
        settings = Settings(model=str(small_model(folder)), engine="checking", max_request_memory=memory)
        self.runtime = Runtime(settings, {OPERATOR: 1})
        self.runtime.core.serve("model", Footprint(LAYOUT, 0))
        self.runtime.state = "serving"
        self.runtime.core.add_host("node", 1)
        self.runtime._add_rank(0, "node", RankHello(1, 1, 4096, bytes(32), (), "", bytes(32), gives_logprobs))
        self.methods = RequestMethods(self.runtime)
        self.client = Calls(60, KnownTokenizer())
        self.events = []
        self.connect()

    def connect(self):
        self.stream = ResponseStream()
        self.calls = {}
        self.client.receive(pb.MultiplexResponse(weights=self.runtime.rules().weights_identity()))
        self.send()

    def send(self):
        for opening in (self.client.next_message() or pb.MultiplexRequest()).open:
            self.calls[opening.call] = Call(self.stream, OPERATOR, opening.call)
            self.methods._open(self.calls[opening.call], opening.request)

    def open(self, top=20):
        request = generate_request([1], 10**6, shift_keep=0, logprobs=top)
        number = self.client.open(request, self.events.append, every_event=False)
        self.send()
        return self.calls[number]

    def generate(self, call, tokens, width=21):
        tokens = np.array(tokens, np.uint32)
        data = expected_logprobs(tokens, VOCAB)[:, :width].tobytes()
        handle = call.entry.handle
        self.runtime._stream_tokens(Output(np.array([handle]), np.array([len(tokens)]), tokens, [(handle, data)]))

    async def read(self):
        response = _response(await self.stream.take(), self.calls, self.runtime.calls)
        self.client.receive(response)
        return response

    @property
    def used_bytes(self):
        return self.runtime.calls.used_bytes


def in_a_loop(test):
    return lambda tmp_path: asyncio.run(test(tmp_path))


TOKENS = (np.arange(7000) % VOCAB).tolist()


@in_a_loop
async def test_a_long_backlog_is_counted_until_it_is_sent_and_comes_in_parts_before_the_end(folder):
    rig = Rig(folder, "4MiB")
    for call in rig.open(), rig.open():
        rig.generate(call, TOKENS)
        rig.runtime.finish(call, pb.Summary())
    assert rig.used_bytes == 2 * 7000 * 21 * 8
    sizes = []
    while rig.calls:
        sizes.append((await rig.read()).ByteSize())
    assert len(sizes) == 3 and max(sizes) < 1 << 20 and rig.used_bytes == 0
    wanted = TOKENS, *logprobs(TOKENS, 20)
    assert [(one.result.tokens, one.result.logprobs, one.result.top_logprobs) for one in rig.events] == [wanted] * 2


@in_a_loop
async def test_a_reader_that_outgrows_the_memory_is_cut_off_and_carries_on_with_nothing_lost(folder):
    rig = Rig(folder, "200KiB")
    call = rig.open()
    rig.generate(call, TOKENS[:100])
    await rig.read()
    rig.generate(call, TOKENS[100:2000])
    assert "--max-request-memory" in str(rig.stream.broken) and rig.used_bytes == 0
    await rig.read()
    assert rig.client.should_reconnect(rig.stream.broken)
    rig.connect()
    rig.generate(rig.calls[0], TOKENS[100:200])
    rig.runtime.finish(rig.calls[0], pb.Summary())
    await rig.read()
    (event,) = rig.events
    assert (event.result.logprobs, event.result.top_logprobs) == logprobs(TOKENS[:200], 20)


@in_a_loop
async def test_an_ended_call_whose_backlog_is_dropped_does_not_pass_for_a_whole_answer(folder):
    rig = Rig(folder, "4MiB")
    call = rig.open()
    rig.generate(call, TOKENS[:9])
    rig.runtime.finish(call, pb.Summary())
    rig.runtime.abort_for_retry([call], "it has stalled")
    assert await rig.read() == pb.MultiplexResponse() and rig.used_bytes == 0


@in_a_loop
async def test_admission_counts_room_for_logprobs(folder):
    rig = Rig(folder, "40KiB")
    assert rig.open(None).entry and rig.open(0).entry
    assert rig.open(20).end.code == StatusCode.RESOURCE_EXHAUSTED


@in_a_loop
async def test_an_engine_without_logprobs_refuses_only_the_requests_that_ask(folder):
    rig = Rig(folder, "4MiB", gives_logprobs=False)
    assert rig.open(None).entry
    refusal = rig.open(0).end
    assert refusal.code == StatusCode.INVALID_ARGUMENT and "engine gives none" in str(refusal)


@pytest.mark.parametrize("width", [0, 3])
def test_an_engine_that_gives_too_few_fails_the_request_and_no_token_goes_out_without_its_own(tmp_path, width):
    async def main():
        rig = Rig(tmp_path, "4MiB")
        rig.generate(rig.open(), [5], width)
        assert not (await rig.read()).token_ids and rig.used_bytes == 0
        assert rig.events[0].code == StatusCode.INTERNAL and "fewer logprobs" in str(rig.events[0])

    asyncio.run(main())


def test_a_service_that_ignores_the_field_is_an_error():
    client, events = Calls(60, KnownTokenizer()), []
    client.open(generate_request([1], 9, logprobs=0), events.append, every_event=True)
    client.receive(pb.MultiplexResponse(calls=[0], counts=[1], token_ids=[5]))
    assert [event.code for event in events] == [StatusCode.FAILED_PRECONDITION]
    assert client.next_message().cancel == [0]

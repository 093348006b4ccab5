"""The tables of growth.py that time a coordinator, a host tier and a gateway, in this process and with no network."""

import asyncio
import gc
import secrets
import sys
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import orjson

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from kvtide.core.host.shared_slots import SharedSlots
from kvtide.core.host.slots import Shape
from kvtide.core.packing import RAW
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.labels import label_of
from kvtide.core.pages.slabs import shared_geometry
from kvtide.core.protocol.connector import EngineHello, EngineReport, Load, ModelInfo, Paging, Relayed
from kvtide.core.protocol.epochs import BY_SALT, Scope
from kvtide.core.protocol.host import Complete, PrepareStore
from kvtide.core.protocol.rank import EvictionConfig
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.results import Event, Result
from kvtide_service.coordinator.api.admin import AdminMethods
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.cache import CacheMethods
from kvtide_service.coordinator.api.leases import LeaseMethods
from kvtide_service.coordinator.api.records import RecordMethods
from kvtide_service.coordinator.api.requests import RequestMethods
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.coordinator.observe.health import HttpProbes
from kvtide_service.coordinator.observe.readers import reading_records
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.gateway import callers, hosted
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, read_request
from kvtide_service.net.wire import encode
from kvtide_service.settings.config import Settings
from tiny_tokenizers import prose, save_chat_tokenizer

PAGING = Paging((("full", None, 1024),), 16, "fp16", 1 << 15, 1 << 30)
NO_DEADLINE = SimpleNamespace(time_remaining=lambda: None)
OPERATOR = Caller("operator", NO_DEADLINE)
NODES = 4

# What is large in each state, and how large. The first is what grows, and the others grow with it.
STATES = {
    "tenants": {"tenants": 2000},
    "models": {"models": 60, "engines": 60},
    "engines": {"engines": 1000},
    "leases": {"leases": 2000},
    "waiting": {"waiting": 10_000},
    "tenants waiting": {"waiting": 2000, "tenants": 2000},
    "salts": {"salts": 20_000},
}


class Fleet(AdminMethods, CacheMethods, RecordMethods, LeaseMethods, RequestMethods):
    """A coordinator's gRPC methods, with engines behind connectors that run nothing and host tiers that only read."""

    def __init__(self, folder, tenants=2, models=1, engines=4, salts=0):
        self.tokens_file = Path(folder, "tokens.yaml")
        self.names = [f"tenant-{number}" for number in range(tenants)]
        options = {"engine": "none", "max_queue": 1 << 16, "tokens_file": self.write_tokens(), "tenant_metrics": True}
        self.runtime = Runtime(Settings.load(options), Tenants(self.tokens_file).weights)
        RequestMethods.__init__(self, self.runtime)
        self.core, self.numbers, self.engines = self.runtime.core, count(), []
        for node in map(str, range(NODES)):
            self.core.add_host(node, 1)
            self.runtime._links[node] = SimpleNamespace(send=encode)
        self.runtime.begin()
        self.runtime.state = "serving"
        for number in range(engines):
            self.add_engine(f"model-{number % models}")
        for salt in range(salts):
            self.core.epochs.begin(self.core.epochs.label(Scope(self.names[0], str(salt))), BY_SALT, 0)

    def write_tokens(self):
        lines = "".join(f"  {name}: {secrets.token_hex(32)}\n" for name in self.names)
        self.tokens_file.write_text(f"operator: {secrets.token_hex(32)}\ntenants:\n{lines}")
        return self.tokens_file

    def add_engine(self, name="model-0"):
        number = len(self.engines)
        served = ModelInfo(name, name.encode(), PAGING, "cpu", b"words")
        self.engines.append(number)
        self.say(number, EngineHello(number, served, f"engine-{number}", 0, 1 << 30, 1024, number))

    def say(self, engine, message):
        self.core.handle(str(engine % NODES), Relayed(engine, message, 0), time.monotonic())

    def report(self, paused=False):
        for engine in self.engines:
            self.say(engine, EngineReport(Load(paused=paused), [], [], {}, {}))

    def admit(self, tenant=0):
        number = next(self.numbers)
        prompt = pb.Prompt(packed_tokens=np.full(256, number, "<u4").tobytes(), model="model-0")
        request = pb.AdmitRequest(prompt=prompt, max_new_tokens=16, ttl_s=300, request_id=f"request-{number}")
        return asyncio.create_task(self.Admit(request, Caller(self.names[tenant % len(self.names)], NO_DEADLINE)))

    async def settle(self):
        self.runtime.poll_soon()
        for _ in range(2):  # the second time for the callers that the polls have woken
            await asyncio.sleep(0)
            while self.runtime._poll_is_due:
                await asyncio.sleep(0)
        assert not self.runtime.error, self.runtime.error


async def longest_turn(work):
    """Await it. Returns its result, and the most CPU seconds for which it has kept other tasks waiting."""
    task, longest_s = asyncio.ensure_future(work), 0
    while not task.done():
        start = time.thread_time()
        await asyncio.sleep(0)
        longest_s = max(longest_s, time.thread_time() - start)
    return task.result(), longest_s


async def tour(folder, rounds, leases=0, waiting=0, **sizes):
    """By call, the median of the seconds that it takes the coordinator's event loop, with the polls that follow."""
    fleet, seconds = Fleet(folder, **sizes), defaultdict(list)
    runtime, tenant = fleet.runtime, fleet.names[0]

    async def timed(name, call, *arguments):
        start = time.thread_time()
        if asyncio.iscoroutine(result := call(*arguments)):
            result = await result
        await fleet.settle()
        seconds[name].append(time.thread_time() - start)
        return result

    fleet.report(paused=bool(waiting))
    tasks = [fleet.admit(number) for number in range(leases + waiting)]
    probes = HttpProbes(runtime)
    with reading_records(runtime):
        await fleet.settle()
        gc.freeze()
        for turn in range(rounds):
            fleet.report(paused=bool(waiting))
            await fleet.settle()
            for _ in range(5):
                tasks.append(await timed("`Admit`", fleet.admit))
                request_id = next(reversed(runtime.calls.by_handle.values())).request_id
                await timed("`Explain`", fleet.Explain, pb.ExplainRequest(request_id=request_id), OPERATOR)
                await timed("`Cancel`", fleet.Cancel, pb.CancelRequest(request_id=request_id), OPERATOR)
                await timed("`EndSession`", fleet.EndSession, pb.SessionId(session="one"), Caller(tenant, None))
            await timed("`Invalidate`", fleet.core.cache_ops.invalidate, Scope(tenant, "salt"), BY_SALT, 0)
            await timed("`ListRequests`", fleet.ListRequests, pb.RequestFilter(limit=50), OPERATOR)
            await timed("`ListModels`", fleet.ListModels, pb.Empty(), Caller(tenant, None))
            await timed("`Status`", fleet.Status, pb.Empty(), OPERATOR)
            probes._scraped_s = -np.inf
            _, longest_s = await timed("a scrape", longest_turn, probes._scrape())
            seconds["its longest turn"].append(longest_s)
            await timed("an engine joins", fleet.add_engine)
            fleet.names += [f"{name}-{turn}" for name in fleet.names[: 1 + len(fleet.names) // 10]]
            tenants = await timed("reading the tokens file", Tenants, fleet.write_tokens())
            await timed("a tenth more tenants", runtime.set_weights, tenants.weights)
            await timed("a new weight", runtime.set_weights, tenants.weights | {tenant: 2})
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return {name: median(times) for name, times in seconds.items()}


def coordinator(arguments):
    columns = []
    with TemporaryDirectory() as folder:
        for sizes in STATES.values():
            small, large = (
                asyncio.run(tour(folder, arguments.rounds, **{name: max(1, sizes[name] // part) for name in sizes}))
                for part in (10 * arguments.scale, arguments.scale)
            )
            columns.append({name: with_growth(small[name], large[name]) for name in large})
    yield "ms", *STATES
    for name in columns[0]:
        yield name, *(column[name] for column in columns)


def full_tier(pages, tenants=2, models=1):
    """Fill a shared host tier with prompts of 64 pages. Each model has its own size of page.

    Returns the seconds of a store that evicts, of a new weight, and of one more tenant.
    """
    geometry, random, seconds = shared_geometry(pages << 16), np.random.default_rng(0), []
    slots = SharedSlots(1, geometry, (), 1, send=lambda rank, answer: None)
    sizes = [(1 << 16) + 512 * model for model in range(models)]
    for model, size in enumerate(sizes):
        slots.join(model)
        slots.attach(model, Shape((size,), RAW))
    slots.committed(geometry.slabs)

    def timed(*messages, model=0):
        start = time.thread_time()
        for message in messages:
            slots.handle(model, message)
        return time.thread_time() - start

    def shares(weights):
        return EvictionConfig({}, tuple(np.divide(weights, sum(weights))))

    timed(shares([1] * tenants))
    for clock in range(pages // 64 + 100):
        model, keys = clock % models, [random.bytes(32) for _ in range(64)]
        label = label_of(random.integers(1 + tenants // 2), "", "", str(model))  # half of the tenants are idle
        order = EvictionBonus().evict_order(clock, 0, 64, 0)
        store = PrepareStore(0, keys, np.full(64, sizes[model]), None, order, np.full(64, label))
        seconds.append(timed(store, Complete(0, written=True), model=model))
    return np.mean(seconds[-100:]), timed(shares([2] + [1] * (tenants - 1))), timed(shares([1] * (tenants + 1)))


def tier(arguments):
    yield "a host tier with", "a store, ms", "a new weight, ms", "a new tenant, ms"
    for name, size in ("tenants", 2000), ("models", 20):
        small, large = (full_tier(4096 + 200_000 // arguments.scale, **{name: count}) for count in (size // 10, size))
        yield f"{size:,} {name}", *map(with_growth, small, large)


class Service:
    """Stands for the client of hosted ranks, and gives a token at each turn of the event loop."""

    async def stream(self, prompt, count, logprobs, **options):
        for token in range(count):
            await asyncio.sleep(0)
            likeliest = {(token + other) % 600: -1.0 - other for other in range(logprobs or 0)}
            yield Event([token % 600]) if logprobs is None else Event([token % 600], None, [-1.0], [likeliest])
        yield Event([], Result.of([], pb.Summary()))


def tools(count):
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}
    listed = [{"function": {"name": f"tool_{number}", "parameters": parameters}} for number in range(count)]
    return {"tools": listed, "tool_choice": "none"}


CHATS = {
    "{:,} messages": (
        5000,
        lambda count: {"messages": [{"role": "user", "content": prose(seed, 50)} for seed in range(count)]},
    ),
    "{:,} tools": (1000, tools),
    "`n` of {:,}": (1000, lambda count: {"n": count}),
    "{:,} tokens, 64 stop strings": (20_000, lambda count: {"max_tokens": count, "stop": [*map(hex, range(64))]}),
    "{:,} tokens, 20 logprobs each": (
        20_000,
        lambda count: {"max_tokens": count, "logprobs": True, "top_logprobs": 20},
    ),
}


async def chat(prompts, fields):
    """The process's CPU seconds for a whole answer, and the longest turn of the event loop."""
    data = orjson.dumps({"messages": [{"role": "user", "content": "the tide"}], "max_tokens": 16} | fields)
    caller, description = callers.Caller(Service()), pb.Description(max_seq_len=1 << 20)

    async def answer():
        return orjson.dumps(await hosted.complete(read_request(CHAT, {}, data, caller, "id", {}), prompts, description))

    start = time.process_time()
    _, longest_s = await longest_turn(answer())
    return time.process_time() - start, longest_s


def gateway(arguments):
    with TemporaryDirectory() as folder:
        prompts = Prompts(str(save_chat_tokenizer(Path(folder))), 1 << 20)
    asyncio.run(chat(prompts, {}))  # compiles the template
    gc.freeze()  # as the gateway does
    yield "a chat with", "ms", "the longest turn, ms"
    for name, (size, fields) in CHATS.items():
        size = max(10, size // arguments.scale)
        small, large = (asyncio.run(chat(prompts, fields(count))) for count in (size // 10, size))
        yield name.format(size), *map(with_growth, small, large)


def with_growth(small_s, large_s):
    return f"{large_s * 1e3:,.2f} ({large_s / small_s:.0f}x)"

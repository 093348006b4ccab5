"""A simulated engine behind a connector. It stores each prompt in its host tier, and checks what it loads.

Like vLLM, it preempts its latest requests when its pool overflows.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Literal

import numpy as np

from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, digest, group_of
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import (
    Attach,
    EngineHello,
    EngineReport,
    HoldSuspended,
    Load,
    LoadRow,
    RequestFinished,
    RequestStarted,
    Reregister,
)
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, ReleaseSuspended, Slots
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.sim.audit import require
from kvtide.sim.node import SimNode

STEP_S = 0.25  # it reports after each step

Condition = Literal["running", "paused", "frozen", "dead"]


@dataclass(eq=False)
class Sequence:
    request: Request  # with its lease's handle
    tag: int
    number: int  # the engine's own
    generated: int = 0
    running: bool = False

    @property
    def computed(self) -> int:
        return len(self.request.tokens) + self.generated - 1 if self.running else 0

    def load(self) -> LoadRow:
        return (
            len(self.request.tokens),
            self.generated,
            self.request.left - self.generated,
            True,
            self.computed,
            self.tag,
        )


class SimEngine:
    def __init__(self, hello: EngineHello, node: SimNode, client: int) -> None:
        self.hello = hello
        self.node = node
        self.condition: Condition = "running"
        self.is_stopping = False  # it finishes its requests, and says that it takes no more
        self.changed_s = 0.0  # when its condition last changed
        self.sequences: list[Sequence] = []  # in order of arrival
        self.counters: Counter[str] = Counter()
        self._footprint = Footprint(hello.served.paging.layout())
        self._ops = count()
        self._events: list[RequestStarted | RequestFinished] = []
        self._cached: list[Key] = []
        self.connect(client)

    def connect(self, client: int) -> None:
        self.link = self.node.connect(client, self._receive)
        self._held: set[int] = set()  # the sequences whose pages it has asked this link's host tier to hold
        self._open: dict[int, PrepareLoad | PrepareStore] = {}
        self.link.send([Attach(self._footprint.page_bytes, self.hello.served, is_rank=True)])
        self._say_hello()

    def add(self, request: Request, tag: int) -> None:
        self.sequences.append(Sequence(request, tag, next(self._ops)))

    def update_weights(self, model_key: Key) -> None:
        self.hello = self.hello._replace(served=self.hello.served._replace(model_key=model_key))
        for sequence in self.sequences:
            self._end_hold(sequence)

    def step(self) -> None:
        """Run the earliest requests that fit, and preempt the others."""
        if self.condition in ("frozen", "dead"):
            return
        stored = []
        if self.condition == "running" and self.sequences:
            self.counters["steps"] += 1
            needed = accumulate(self._bytes(len(one.request.tokens) + one.generated) for one in self.sequences)
            for sequence, needed_bytes in list(zip(self.sequences, needed, strict=True)):
                if needed_bytes <= self.hello.pool_bytes:
                    stored += self._run(sequence)
                elif sequence.running:
                    self._preempt(sequence)
        self._cached += stored
        self._report([Change(True, stored)])

    def _run(self, sequence: Sequence) -> list[Key]:
        """Generate a token. Returns the blocks that are cached from now on."""
        request = sequence.request
        if not sequence.generated:
            self._events.append(
                RequestStarted(request._replace(handle=sequence.number), "", "", 0, 0, 0, lease_tag=sequence.tag)
            )
        if not sequence.running:
            sequence.running = True
            self._load_and_store(request)
            self._end_hold(sequence)
        sequence.generated += 1
        if sequence.generated < request.left:
            return []
        self.sequences.remove(sequence)
        self._events.append(RequestFinished(sequence.number, request.left, False, []))
        return self._pages(request)

    def _load_and_store(self, request: Request) -> None:
        pages = self._pages(request)
        sizes = np.array([self._footprint.page_bytes[group_of(page)] for page in pages], np.int64)
        load = PrepareLoad(next(self._ops), pages)
        store = PrepareStore(next(self._ops), pages, sizes, None, 0 * sizes, 0 * sizes + request.label)
        self._open |= {load.op: load, store.op: store}
        self.link.send([load, store])

    def _preempt(self, sequence: Sequence) -> None:
        sequence.running = False
        self.counters["engine_preemptions"] += 1
        self._held.add(sequence.number)
        self.link.send([HoldSuspended(sequence.number, self._pages(sequence.request))])

    def _end_hold(self, sequence: Sequence) -> None:
        if sequence.number in self._held:
            self._held.remove(sequence.number)
            self.link.send([ReleaseSuspended(sequence.number, [])])

    def _bytes(self, tokens: int) -> int:
        return sum(self._footprint.page_bytes) * -(-tokens // self._footprint.block_size)

    def _pages(self, request: Request) -> list[Key]:
        prefix = Prefix.whole(request.keys, self._footprint)
        return prefix.select(np.ones((len(prefix.keys), len(request.keys)), np.bool_))

    def _content(self, page: Key) -> bytes:
        """Return what this engine's KV for a page is. It differs from that of an engine with other pages."""
        size_bytes = self._footprint.page_bytes[group_of(page)]
        return (digest(page, repr(self.hello.served.paging).encode()) * size_bytes)[:size_bytes]

    def _say_hello(self) -> None:
        self.link.send([self.hello])
        if self.condition != "frozen":
            self._report([Change(True, self._cached.copy())])

    def _report(self, changes: list[Change]) -> None:
        rows = [sequence.load() for sequence in self.sequences]
        held_bytes = sum(self._bytes(sequence.computed) for sequence in self.sequences)
        paused = self.condition == "paused" or self.is_stopping
        load = Load.of(rows, held_bytes, 0, self.counters["steps"], paused=paused)
        self.link.send([EngineReport(load, self._events, changes, {}, {}, self.hello.served.model_key)])
        self._events = []

    def _receive(self, message: object) -> None:
        if isinstance(message, Reregister):
            self._say_hello()
        elif isinstance(message, Slots) and message.granted:
            op = self._open.pop(message.op)
            for index, offset in zip(message.indices.tolist(), message.offsets.tolist(), strict=True):
                content = self._content(op.keys[index])
                slot = self.node.arena[offset : offset + len(content)]
                if isinstance(op, PrepareStore):
                    slot[:] = np.frombuffer(content, np.uint8)
                else:
                    require(slot.tobytes() == content, "bytes: a connector loads what was written for its key")
                    self.counters["connector_hits"] += 1
            self.link.send([Complete(op.op, isinstance(op, PrepareStore))])

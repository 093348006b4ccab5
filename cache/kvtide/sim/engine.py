"""A simulated engine behind a connector. It stores each prompt in its host tier, and checks what it loads."""

from collections import Counter
from itertools import count
from typing import Literal

import numpy as np

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import EngineHello, EngineReport, Load, RequestFinished, RequestStarted, Reregister
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, Slots
from kvtide.core.protocol.request import Request
from kvtide.sim.audit import require
from kvtide.sim.node import SimNode

STEP_S = 0.25  # it reports after each step
PAGE_BYTES = 32  # a page holds its own key

Condition = Literal["running", "paused", "frozen", "dead"]


class SimEngine:
    def __init__(self, hello: EngineHello, node: SimNode, client: int) -> None:
        self.hello = hello
        self.node = node
        self.condition: Condition = "running"
        self.changed_s = 0.0  # when its condition last changed
        self.requests: dict[int, tuple[Request, int]] = {}  # each with the tokens that it has generated
        self.counters: Counter[str] = Counter()
        self._ops = count()
        self._events: list[RequestStarted | RequestFinished] = []
        self._cached: list[Key] = []
        self.connect(client)

    def connect(self, client: int) -> None:
        self.link = self.node.connect(client, self._receive)
        self._open: dict[int, PrepareLoad | PrepareStore] = {}
        self._say_hello()

    def add(self, request: Request) -> None:
        self.requests[request.handle] = request, 0
        self._events.append(RequestStarted(request, "", "", 0, 0, 0))
        sizes, zeros = np.full(len(request.keys), PAGE_BYTES), np.zeros(len(request.keys), np.int64)
        load = PrepareLoad(next(self._ops), request.keys)
        store = PrepareStore(next(self._ops), request.keys, sizes, None, zeros, zeros + request.label)
        self._open |= {load.op: load, store.op: store}
        self.link.send([load, store])

    def step(self) -> None:
        if self.condition in ("frozen", "dead"):
            return
        stored = []
        if self.condition == "running" and self.requests:
            self.counters["steps"] += 1
            for handle, (request, generated) in list(self.requests.items()):
                self.requests[handle] = request, generated + 1
                if generated + 1 == request.left:
                    del self.requests[handle]
                    self._events.append(RequestFinished(handle, request.left, False, []))
                    stored += request.keys
        self._cached += stored
        self._report([Change(True, stored)])

    def _say_hello(self) -> None:
        self.link.send([self.hello])
        if self.condition != "frozen":
            self._report([Change(True, self._cached.copy())])

    def _report(self, changes: list[Change]) -> None:
        rows = [(len(request.tokens), done, request.left - done, 1) for request, done in self.requests.values()]
        prompts, generated, left, exact = np.array(rows, np.int64).reshape(-1, 4).T
        computed = prompts + generated
        held_bytes = PAGE_BYTES * int(np.ceil(computed / self.hello.served.paging.block_size).sum())
        paused = self.condition == "paused"
        load = Load(prompts, generated, left, exact, computed, held_bytes, 0, self.counters["steps"], paused)
        self.link.send([EngineReport(load, self._events, changes, {}, {}, self.hello.served.model_key)])
        self._events = []

    def _receive(self, message: object) -> None:
        if isinstance(message, Reregister):
            self._say_hello()
        elif isinstance(message, Slots) and message.granted:
            op = self._open.pop(message.op)
            for index, offset in zip(message.indices.tolist(), message.offsets.tolist(), strict=True):
                slot = self.node.arena[offset : offset + PAGE_BYTES]
                if isinstance(op, PrepareStore):
                    slot[:] = np.frombuffer(op.keys[index], np.uint8)
                else:
                    require(slot.tobytes() == op.keys[index], "bytes: a connector loads what was written for its key")
                    self.counters["connector_hits"] += 1
            self.link.send([Complete(op.op, isinstance(op, PrepareStore))])

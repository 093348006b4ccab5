"""Keeping the coordinator up to date with an engine, from the client's thread: an idle engine makes no calls."""

import asyncio
import time
from collections import Counter, deque
from typing import NoReturn

import numpy as np

from kvtide.core.protocol.connector import HEARTBEAT_S, EngineHello, EngineReport, Load, RequestFinished, RequestStarted
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.vllm.device import Device
from kvtide_service.connectors.vllm.hooks import EngineHooks
from kvtide_service.connectors.vllm.keys import RequestKeys, known_digest
from kvtide_service.connectors.vllm.sequence import Sequence

REPORT_S = 0.05
# A request's end sets its blocks' eviction order, so it is sent only once its last stores should have landed.
LINGER_S = 0.25


class Reporter:
    def __init__(
        self, hello: EngineHello, sequences: dict[str, Sequence], device: Device, keys: RequestKeys, hooks: EngineHooks
    ) -> None:
        self.counters: Counter[str] = Counter()
        self.started: deque[RequestStarted] = deque()
        self.finished: deque[tuple[float, RequestFinished]] = deque()  # with when
        self._hello, self._sequences, self._device, self._keys = hello, sequences, device, keys
        self._hooks = hooks
        self._told: object = None
        self._told_adapters: dict[str, bytes] = {}

    async def run(self, client: Client) -> NoReturn:
        last: Session | None = None
        while True:
            session, changes = client.session, self._device.take_changes()
            model_key = self._keys.model_key
            events: list[RequestStarted | RequestFinished] = [self.started.popleft() for _ in range(len(self.started))]
            while self.finished and self.finished[0][0] < time.monotonic() - LINGER_S:
                events.append(self.finished.popleft()[1])
            if session and not (session.greeted and session is last):
                session.greeted, self._told, self._told_adapters = True, None, {}
                session.send(self._hello._replace(served=self._hello.served._replace(model_key=model_key)))
                changes = self._device.all_keys()
            if session:
                self._hello = self._hello._replace(secret=session.key_context.key_state.secret)
            last = session
            counters = dict(self.counters)
            now = counters, len(self._sequences), model_key, self._hooks.is_paused, time.monotonic() // HEARTBEAT_S
            if session and (events or changes or now != self._told):
                self._told = now
                session.send(EngineReport(self._load(), events, changes, self._new_adapters(), counters, model_key))
            await asyncio.sleep(REPORT_S)

    def _load(self) -> Load:
        pool, columns = self._device.pool, [sequence.load() for sequence in list(self._sequences.values())]
        blocks = pool.num_gpu_blocks - 1
        held = blocks - pool.get_num_free_blocks()
        cached = min(blocks - held, max(0, self._device.named_blocks - held))
        held_bytes, cached_bytes = (count * self._hello.pool_bytes // blocks for count in (held, cached))
        prompts, generated, left, exact, computed = np.array(columns, np.int64).reshape(-1, 5).T
        sizes = held_bytes, cached_bytes
        return Load(prompts, generated, left, exact, computed, *sizes, self.counters["steps"], self._hooks.is_paused)

    def _new_adapters(self) -> dict[str, bytes]:
        known = {name: known_digest(adapter) or b"" for name, adapter in list(self._keys.adapters.by_name.items())}
        new, self._told_adapters = dict(known.items() - self._told_adapters.items()), known
        return new

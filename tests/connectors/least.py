"""The least engine that can use the connectors' client."""

import asyncio
import os
import time
from functools import partial

import numpy as np
import torch

from kvtide.core.pages.keys import chain
from kvtide.core.protocol.connector import HEARTBEAT_S, Attach, EngineHello, EngineReport, Load, ModelInfo, Paging
from kvtide.core.protocol.epochs import Scope
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.copier import fence
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import Pages, as_pool, load, store
from serving import until

BLOCK, LAYERS, PAGES, VALUES = 16, 4, 64, 32_768
PAGE_BYTES = LAYERS * VALUES * 2
# An engine on a GPU has the tier pack its pages, which a client on a CPU can do too.
SERVED = ModelInfo("a model", b"weights", Paging((("full", None, PAGE_BYTES),), BLOCK, "bf16", 4096, 1000), "cuda")


class Engine:
    def __init__(self, socket, device="cpu", page_bytes=PAGE_BYTES, wait_s=30):
        self.kv = torch.randn(LAYERS, PAGES, VALUES, device=device).bfloat16()
        pool = as_pool(self.kv, PAGES, VALUES, [(LAYERS, PAGES * VALUES), (VALUES, 1)])
        self.client = Client(Options(socket, wait_s=wait_s), Attach((page_bytes,), SERVED), [pool])
        self.client.settle()

    def call(self, work):
        session = until(lambda: self.client.session)
        future = self.client.post(lambda: work(session))
        self.client.flush()
        return future.result()

    def pages(self, tokens):
        epochs = until(lambda: self.client.session).key_context.epochs
        scope, numbers = Scope(model=SERVED.model_key, served_name=SERVED.name), np.arange(len(tokens) // BLOCK)
        keys = chain(epochs.root(scope), np.array(tokens, np.uint32), BLOCK)
        return Pages(keys, 0 * numbers, numbers, numbers, 0 * numbers + epochs.label(scope))

    def store(self, tokens, intact=lambda at: at >= 0):
        pages, after = self.pages(tokens), fence(self.kv.device)
        return self.call(lambda session: store(session, pages, after, intact))

    def load(self, tokens):
        pages, after = self.pages(tokens), fence(self.kv.device)
        return self.call(lambda session: load(session, pages, after))

    def register(self):
        async def greet(session):
            session.send(EngineHello(os.getpid(), SERVED, "http://here", 3, PAGES * PAGE_BYTES, 8, time.time_ns()))
            while True:
                session.send(EngineReport(Load(), [], [], {}, {}))
                await asyncio.sleep(HEARTBEAT_S)

        self.client.post(partial(greet, until(lambda: self.client.session)))
        self.client.flush()

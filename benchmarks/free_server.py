"""An engine behind a connector that computes nothing: it registers as a rank, and answers OpenAI's API as vLLM would.

    python benchmarks/free_server.py SOCKET PORT [TOKENIZER]

A stream has `max_tokens` chunks, each written by itself, and the body's `pause_ms` lies between them.
An answer's `system_fingerprint` has the port and the request's salt.
"""

import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager, closing, suppress

import orjson
import uvloop
from aiohttp import web

from kvtide.core.protocol.connector import Attach, EngineHello, Load, ModelInfo, Paging
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.reporter import Reporter, Summary

MODEL = "free"
CONTEXT, BLOCK, PAGE_BYTES = 1 << 17, 16, 4096
PAGING = Paging((("full", None, PAGE_BYTES),), BLOCK, "fp16", CONTEXT, 1 << 18)


class FreeServer(Reporter):
    def __init__(self, socket, port, tokenizer_source="", pool_tokens=1 << 22, host="127.0.0.1", **version):
        """`version` has any fields of its ModelInfo that are to differ."""
        self.address = f"http://{host}:{port}"
        served = ModelInfo(MODEL, b"free", PAGING, "cpu", tokenizer_source=tokenizer_source)._replace(**version)
        self.models = [{"id": served.name, "object": "model", "parent": None}]
        self.load = Load()  # with no requests, so each lease counts in full until it is released
        self._socket, self._port = socket, port
        pool_bytes = pool_tokens // BLOCK * PAGE_BYTES
        super().__init__(EngineHello(os.getpid(), served, self.address, 0, pool_bytes, 1024, port))

    @asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=64 << 20)
        app.add_routes([web.post("/v1/{path:.*}", self.complete), web.get("/{path:v1/models|health}", self._models)])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        self.listener = web.TCPSite(runner, "127.0.0.1", self._port, backlog=1024)
        await self.listener.start()
        with closing(Client(Options(self._socket), Attach((PAGE_BYTES,), self._hello.served, True))) as client:
            self.connector = client
            client.post(lambda: self.run(client))
            client.flush()
            try:
                yield
            finally:
                await runner.cleanup()

    async def complete(self, request):
        body = orjson.loads(await request.read())
        chat = request.path.endswith("chat/completions")
        choice = {"index": 0, "finish_reason": None} | ({"delta": {"content": " a"}} if chat else {"text": " a"})
        answer = {"id": ("chatcmpl-" if chat else "cmpl-") + request.headers.get("X-Request-Id", "")}
        answer |= {"object": "chunk", "created": int(time.time()), "model": MODEL, "choices": [choice]}
        answer["system_fingerprint"] = f"{self._port} {body.get('cache_salt')}"
        if not body.get("stream"):
            return web.Response(body=orjson.dumps(answer), content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        event, due_s = b"data: %b\n\n" % orjson.dumps(answer), time.monotonic()
        with suppress(ConnectionError):
            await response.prepare(request)
            for _ in range(body.get("max_tokens", 16)):
                await response.write(event)
                due_s += body.get("pause_ms", 0) / 1e3
                await asyncio.sleep(max(0, due_s - time.monotonic()))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _models(self, request):
        return web.json_response({"object": "list", "data": self.models})

    def _look(self, session):
        return Summary(self._hello.served.model_key, len(self.load.prompts), self.load.paused), []

    def _all_keys(self):
        return []

    def _load(self):
        return self.load


async def main(socket, port, tokenizer=""):
    async with FreeServer(socket, int(port), tokenizer).running():
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))

"""A service with tokens and TLS, and two engines that compute nothing and whose HTTP servers run in this process."""

import asyncio
import os
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from benchmarks.free_server import FreeServer

from connectors.service import serve_engines, socket_name
from gateways import Front
from kvtide_service.gateway import engines
from kvtide_service.gateway.server import serve_http
from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.gateway import GatewaySettings
from serving import free_port, save_tokenizer, until

POOL_TOKENS = 1024


class Engine(FreeServer):
    """It keeps what it has been sent. A test may set `answer` to a handler of its own."""

    def __init__(self, *arguments, **version):
        super().__init__(*arguments, pool_tokens=POOL_TOKENS, **version)
        self.calls, self.open, self.answer = [], 0, None

    async def complete(self, request):
        self.calls.append((request.headers, await request.json()))
        self.open += 1
        try:
            return await (self.answer or super().complete)(request)
        finally:
            self.open -= 1

    async def serve(self):
        async with self.running():
            await asyncio.Future()


@contextmanager
def in_thread(serving):
    def run():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    loop = asyncio.new_event_loop()
    task = loop.create_task(serving)
    (thread := threading.Thread(target=run)).start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


@pytest.fixture(scope="package")
def site(secrets, collector, tmp_path_factory):
    tokenizer = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), ["unknown", "tide"])
    flags = *secrets.flags, "--max-queue", 1, "--gateway-listen", "127.0.0.1:0", "--policy", "guaranteed_no_evict"
    options = {"client": secrets.access("operator"), "env": os.environ | collector.variables}
    with ExitStack() as stack:
        served = stack.enter_context(serve_engines(socket_name(), *flags, **options))
        served.engines = [Engine(served.socket, free_port(), str(tokenizer)) for _ in range(2)]
        for engine in served.engines:
            stack.enter_context(in_thread(engine.serve()))
        until(lambda: [rank.up for rank in served.client.status().ranks] == [True, True], 120)
        yield served


@pytest.fixture
def served(site):
    """No test may leave a lease behind, or a request in an engine."""
    for engine in site.engines:
        engine.calls, engine.answer = [], None
        del engine.models[1:]
    yield site
    until(lambda: not any(engine.open for engine in site.engines))
    until(lambda: not any(rank.leases for rank in site.client.status().ranks), 5)  # sooner than one expires
    site.wait_idle()


@pytest.fixture
def add(served, monkeypatch):
    """Starts one more engine, which the end of the test or its own `stop` removes."""

    def is_rank(engine):
        return any(rank.address == engine.address and not rank.unavailable for rank in served.client.status().ranks)

    def add(tokenizer_folder="", **version):
        engine = Engine(served.socket, free_port(), str(tokenizer_folder), **version)
        running = stack.enter_context(ExitStack())
        running.callback(until, lambda: all(rank.address != engine.address for rank in served.client.status().ranks))
        running.enter_context(in_thread(engine.serve()))
        engine.stop = running.close
        until(lambda: is_rank(engine))
        return engine

    monkeypatch.setattr(engines, "LIST_S", 0)
    with ExitStack() as stack:
        yield add


@pytest.fixture
def start(served, secrets):
    """Starts a gateway in this process, so that a test can lower its limits."""
    with ExitStack() as stack:

        def start(address=served.address, **settings):
            listener = stack.enter_context(listen_at("--listen", "127.0.0.1:0"))
            front = Front(f"http://127.0.0.1:{listener.getsockname()[1]}")
            settings = GatewaySettings(address, **{"tls_ca": secrets.ca, "drain_s": 0} | settings)
            stack.enter_context(in_thread(serve_http(settings, listener)))
            stack.enter_context(front.http)
            return front

        yield start


@pytest.fixture
def front(start):
    return start()


@pytest.fixture
def ask(front, secrets):
    """Asks for a plain completion. What is not an argument of OpenAI's client goes into the body as it is."""

    def ask(tenant="ann", *, model="free", prompt=(1, 2, 3), stream=False, timeout=60, headers=None, **body):
        create = front.openai(secrets.tokens[tenant]).completions.create
        return create(
            model=model, prompt=prompt, stream=stream, timeout=timeout, extra_headers=headers, extra_body=body
        )

    return ask

"""One real service for all the tests of vLLM's scheduler, and engines on it."""

import asyncio
from contextlib import ExitStack
from functools import partial

import pytest

from connectors import modelless
from connectors.modelless import BLOCK, FULL, PAGE_BYTES, model_folder
from connectors.service import serve_engines, settled, socket_name
from serving import free_port, prompt, until

seeds = iter(range(1000))


def fresh(length=10 * BLOCK + 5):
    return prompt(next(seeds), length)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def served(model):
    port = free_port(2)
    with serve_engines(
        socket_name(), "--events-listen", f"127.0.0.1:{port}", "--metrics-listen", "127.0.0.1:0"
    ) as served:
        served.events = f"tcp://127.0.0.1:{port}"
        with modelless.Engine(model, served.socket):
            served.client.wait_ready(timeout=60)
        yield served


@pytest.fixture
def start(served, model):
    with ExitStack() as engines:

        def start(*specs, folder=model, socket=served.socket, **settings):
            return engines.enter_context(modelless.Engine(folder, socket, specs or (FULL,), **settings))

        yield start
    until(lambda: not served.client.status().ranks)
    settled(served)  # so no test has leaked a slot


def landed(served, engine):
    """Wait until the engine's stores are in the status, and return the host tier's pages."""

    async def drain(client):
        await asyncio.gather(*client._tasks - {asyncio.current_task()})
        await client.session.peek([])

    for client in filter(None, (shard.side._client for shard in engine.shards)):
        drained = client.post(partial(drain, client))
        client.flush()
        drained.result()
    served.client.invalidate(salt="nobody's")  # whose answer follows the host tier's reports
    return settled(served) // PAGE_BYTES


def stored(served, engine, tokens, **options):
    """Run a request, and return the pages that it has added to the host tier."""
    before = landed(served, engine)
    engine.run(tokens, **options)
    return landed(served, engine) - before

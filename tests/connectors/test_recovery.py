"""A service with no hosted model, over a disk, as its coordinator and its host tier are killed."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
import torch

from connectors.least import BLOCK, PAGE_BYTES, Engine
from connectors.service import host_pid, serve_engines, settled, socket_name
from kvtide.errors import InputError
from kvtide_service.actors.host.connectors import listen_for_engines
from serving import free_port, until
from two_nodes import two_nodes

pytestmark = pytest.mark.engines


def test_an_engines_blocks_outlast_the_coordinator_and_come_back_from_the_disk(tmp_path):
    name, tokens = socket_name(), [1] * (8 * BLOCK)
    with two_nodes({"num_cpus": 0}) as cluster, ExitStack() as stack:
        flags = "--ray-address", cluster.address, "--listen", f"127.0.0.1:{free_port()}"
        flags += "--disk-path", tmp_path, "--disk-size", "64MiB"
        first = stack.enter_context(serve_engines(name, *flags, env=cluster.env))
        engine = Engine(name)
        stack.enter_context(closing(engine.client))
        assert engine.store(tokens)
        until(lambda: first.client.status().nodes[0].disk.cached >= 8 * PAGE_BYTES)
        stored, session = engine.kv[:, :8].clone(), engine.client.session

        first.process.kill()
        assert engine.load(tokens).all()
        second = stack.enter_context(serve_engines(name, *flags, env=cluster.env))
        until(lambda: second.client.status().model == "a model" and settled(second))
        assert engine.client.session is session and engine.load(tokens).all()
        with pytest.raises(InputError, match="set another --socket"):
            listen_for_engines(name, None)

        os.kill(host_pid(second), signal.SIGKILL)
        until(lambda: engine.client.session not in (None, session))
        engine.kv.zero_()
        until(lambda: engine.load(tokens).all())
        assert torch.equal(engine.kv[:, :8], stored)

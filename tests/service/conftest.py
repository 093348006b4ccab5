import os
from contextlib import ExitStack

import grpc
import pytest

from collector import collecting
from kvtide_service import Client
from kvtide_service.client.channel import Target
from serving import Secrets, kvtide, serve_checking


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="session")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="session")
def _secured(secrets, collector):
    sizes = "--device-tokens", 4096, "--block-size", 16, "--host-size", "4MiB"
    limits = "--max-queue", 200, "--max-request-memory", "4MiB"
    watching = "--metrics-listen", "127.0.0.1:0", "--log-format", "json", "--log-requests", "--events"
    tls = *secrets.flags, "--tls-client-ca", secrets.ca
    options = {"client": secrets.access("operator"), "env": os.environ | collector.variables}
    with serve_checking("--ranks", 2, *sizes, *limits, *watching, *tls, **options) as served:
        yield served


@pytest.fixture
def secured(_secured):
    """A service with tokens, mutual TLS and metrics. No test may leave anything held, kill a rank or log a crash."""
    before, logged = [rank.incarnation for rank in _secured.client.status().ranks], len(_secured.log)
    yield _secured
    assert [rank.incarnation for rank in _secured.wait_idle().ranks] == before
    assert "Traceback" not in _secured.log[logged:]


@pytest.fixture
def client_of(secured, secrets):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(Client(secured.address, **secrets.access(name)))


@pytest.fixture
def command(secured, secrets):
    def run(*arguments, tenant="operator"):
        tls = "--tls-ca", secrets.ca, "--tls-cert", secrets.cert, "--tls-key", secrets.key
        env = os.environ | {"KVTIDE_TOKEN": secrets.tokens[tenant], "COLUMNS": "200"}
        return kvtide(*arguments, secured.address, *tls, env=env)

    return run


@pytest.fixture
def channel(secured, secrets):
    """It has a certificate, and sends no token unless a call does."""
    with Target(secured.address, **secrets.access("ann")).channel(grpc) as channel:
        yield channel

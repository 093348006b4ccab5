import secrets

import pytest

from stores import Proxy, s3_environment, seaweedfs


@pytest.fixture(scope="session")
def s3_server():
    with seaweedfs():
        yield


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """Every S3 request of the test, and of the processes that it starts, goes through it."""
    with Proxy() as proxy:
        for name, value in s3_environment(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def s3_url(proxy):
    return f"s3://kvtide/{secrets.token_hex(4)}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.store)])
def url(request, tmp_path):
    """An empty store of each kind."""
    return request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path.as_uri()

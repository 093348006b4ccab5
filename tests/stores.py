"""Stores for tests: a real SeaweedFS, and a proxy in front of it that counts requests and makes them fail."""

import asyncio
import http.client
import json
import math
import os
import subprocess
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from host_tiers import IDS, RANK, host_tier, outcome
from kvtide.core.protocol.host import COORDINATOR, Complete, KeyState, PrepareStore, Stage
from kvtide.core.protocol.store import StoreLease
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.pages import StorePages
from serving import until

ACCESS_KEY, SECRET_KEY = "kvtide-test-access-key", "kvtide-test-secret-key"
S3_PORT = 8333
KEY_STATE = KeyState(1, ("store",), ("",), np.array([0, 0, 1]))
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


def s3_environment(port=S3_PORT):
    """With explicit credentials and an endpoint, obstore asks no other address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }


def has_only_loopback():
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


@contextmanager
def seaweedfs():
    """Run SeaweedFS with a bucket named kvtide. It takes fixed ports, so it needs a network of its own."""
    assert has_only_loopback(), "run SeaweedFS in a network namespace with only loopback, as the Makefile does"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [
            {"name": "anonymous", "actions": ["Admin"]},
            {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]},
        ]
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        command = ["weed", "server", "-dir", folder, "-ip", "127.0.0.1", "-ip.bind", "127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB", "256", "-volume.max", "64"]
        command += ["-master.peers", "none"]
        command += ["-s3", "-s3.config", f"{folder}/s3.json", "-s3.port.iceberg", "0"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)

        def has_bucket():
            assert process.poll() is None, Path(folder, "log").read_text()
            with suppress(OSError):
                return _request("PUT", "/kvtide")[0] in (200, 409)

        def takes_writes():
            with suppress(OSError), patch.dict(os.environ, s3_environment()):
                for name in "first", "second", "third":
                    ObjectStore("s3://kvtide").put(name, bytes(100))
                return True

        try:
            until(has_bucket, 200)
            until(takes_writes, 200)  # after its first write it stalls for 15 s, while it makes volumes
            yield
        finally:
            process.kill()
            process.wait()


class Proxy(ThreadingHTTPServer):
    """Passes requests on to SeaweedFS. It answers 503 to those for which `refuses(method, path)` is true."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.requests = []
        self.refuses = lambda method, path: False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if self.server.refuses(self.command, self.path):
            status, headers, content = 503, [], SLOW_DOWN
        else:
            status, headers, content = _request(self.command, self.path, body, dict(self.headers))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = forward


def _request(method, path, body=b"", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", S3_PORT, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()


@asynccontextmanager
async def store_tier(url, page_bytes, size_bytes, store=None):
    """A real host tier on this store, which it has listed."""
    ObjectStore(url).make_folder()
    async with host_tier(page_bytes, size_bytes, store=store or StorePages(ObjectStore(url), 3600)) as server:
        server.driver.receive(COORDINATOR, [KEY_STATE, StoreLease(10**6, shared=True, leads=True)])
        await eventually(lambda: server.tier.state().store.listed)
        yield server


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


def finish(server, pages):
    """Do as a rank does when a request with these pages has finished."""
    contents, op = list(pages.values()), next(IDS)
    sizes = np.array(list(map(len, contents)))
    server.driver.receive(RANK, [PrepareStore(op, list(pages), sizes, None, backup=True)])
    slots = server.to_rank.pop()
    for index, offset in zip(slots.indices, slots.offsets, strict=True):
        server.arena.bytes.data[offset : offset + len(contents[index])] = contents[index]
    server.driver.receive(RANK, [Complete(op, written=True)])


async def share(server, pages):
    """Use these pages twice, and wait until they have been written."""
    for _ in range(2):
        finish(server, pages)
    await eventually(lambda: not server.tier.state().store.unwritten_pages)


async def load(server, keys, recompute_s=math.inf):
    await outcome(server, Stage(next(IDS), keys, 0, recompute_s=recompute_s))

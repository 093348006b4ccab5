"""What kvtide assumes of obstore, against a local server that gives the answers that S3, GCS and Azure document."""

import errno
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import numpy as np
import pytest

from kvtide.errors import InputError
from kvtide.memory import vectors
from kvtide.memory.store import bucket
from kvtide.memory.store.bucket import ObjectStore


class Canned(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.headers = self.headers
        self.server.request = self.command, unquote(self.path)
        status, body, headers = self.server.answer
        self.send_response_only(status)
        for name, value in {"ETag": '"1"', "Last-Modified": self.date_time_string(), **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def server(monkeypatch):
    """With credentials and an endpoint for each cloud, obstore asks no other address."""
    with HTTPServer(("127.0.0.1", 0), Canned) as server:
        server.url, server.answer = f"http://127.0.0.1:{server.server_port}", (200, b"", {})
        for name in [name for name in os.environ if name.startswith(tuple(bucket.VARIABLES.values()))]:
            monkeypatch.delenv(name)
        environment = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hunter2", "GOOGLE_BEARER_TOKEN": "hunter2"}
        environment |= {"AZURE_STORAGE_ACCOUNT_NAME": "account", "AZURE_STORAGE_ACCOUNT_KEY": "aHVudGVyMg=="}
        environment |= dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"), server.url)
        environment |= {f"{prefix}ALLOW_HTTP": "true" for prefix in bucket.VARIABLES.values()}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def create(scheme="s3"):
    ObjectStore(f"{scheme}://bucket/prefix").put("epochs/1", b"record", if_absent=True)


@pytest.mark.parametrize(
    ("scheme", "header", "value"),
    [("s3", "If-None-Match", "*"), ("gs", "x-goog-if-generation-match", "0"), ("az", "If-None-Match", "*")],
)
def test_a_create_is_conditional_and_losing_the_race_raises_file_exists(server, scheme, header, value):
    create(scheme)
    assert server.headers[header] == value
    assert server.request == ("PUT", "/bucket/prefix/kvtide/epochs/1")
    for status in 409, 412:
        server.answer = status, b"", {}
        with pytest.raises(FileExistsError):
            create(scheme)


@pytest.mark.parametrize("scheme", bucket.VARIABLES)
def test_a_range_that_passes_the_end_of_an_object_is_short_and_is_no_error(server, scheme):
    store = ObjectStore(f"{scheme}://bucket")
    server.answer = 206, b"cd", {"Content-Range": "bytes 2-3/4"}
    assert store.get("object", range(2, 6)) == b"cd"
    assert not store.read_into("object", 2, [memoryview(bytearray(4))])
    server.answer = 416, b"", {}
    assert store.get("object", range(4, 6)) == b""


@pytest.mark.parametrize("scheme", bucket.VARIABLES)
def test_variables_may_end_in_a_newline_or_be_empty(server, monkeypatch, scheme):
    for name, value in list(os.environ.items()):
        if name.startswith(bucket.VARIABLES[scheme]):
            monkeypatch.setenv(name, f"{value}\r\n")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    create(scheme)
    assert server.headers["Authorization"] and "x-amz-security-token" not in server.headers


def test_an_endpoint_without_a_scheme_is_refused_by_name(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removeprefix("http://"))
    with pytest.raises(InputError, match="AWS_ENDPOINT_URL should begin with https://"):
        create()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("AWS_CONDITIONAL_PUT", "disabled", "Unset AWS_CONDITIONAL_PUT"), ("AWS_ACCESS_KEY_ID", "i\nd", "are malformed")],
)
def test_a_setting_that_obstore_rejects_late_is_a_failure_of_the_store(server, monkeypatch, name, value, cause):
    """Anything but an OSError would end the coordinator or the host tier."""
    monkeypatch.setenv(name, value)
    with pytest.raises(OSError, match=cause):
        create()


def listing(name):
    fields = f"<Key>kvtide/pages/{name}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
    return f"<ListBucketResult><Contents>{fields}</Contents></ListBucketResult>".encode()


@pytest.mark.parametrize(
    ("call", "status", "body", "cause"),
    [
        (lambda store: list(store.names("pages")), 301, b"", "Set AWS_REGION"),
        (lambda store: list(store.names("pages")), 404, b"<Error><Code>NoSuchBucket</Code></Error>", "NoSuchBucket"),
        (lambda store: list(store.names("pages")), 200, listing("a//b"), "has // in its name"),
        (lambda store: list(store.names("pages")), 200, listing("a/../b"), "has . or .."),
        (lambda store: store.get("object", range(2, 4)), 200, b"abcdef", "range of bytes"),
        (lambda store: store.delete("object"), 403, b"<Error><Code>AccessDenied</Code></Error>", "AccessDenied"),
    ],
    ids=["region", "no bucket", "empty segment", "dots", "no ranges", "no right to delete"],
)
def test_an_error_names_its_cause(server, call, status, body, cause):
    server.answer = status, body, {}
    with pytest.raises(OSError, match=cause):
        call(ObjectStore("s3://bucket"))


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_delete_is_a_plain_request_and_an_object_that_has_gone_is_no_error(server, scheme):
    server.answer = 404, b"<Error><Code>NoSuchKey</Code></Error>", {}
    ObjectStore(f"{scheme}://bucket").delete("object")
    assert server.request == ("DELETE", "/bucket/kvtide/object")


@pytest.mark.parametrize("status", ["202 Accepted", "404 The specified blob does not exist."])
def test_a_delete_from_azure_is_a_batch_and_an_object_that_has_gone_is_no_error(server, status):
    part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status}\r\nx-ms-version: 1\r\n\r\n"
    server.answer = 202, f"--b\r\n{part}\r\n--b--\r\n".encode(), {"Content-Type": "multipart/mixed; boundary=b"}
    ObjectStore("az://bucket").delete("object")
    assert server.request == ("POST", "/bucket?restype=container&comp=batch")


def test_a_folder_syncs_a_created_object_and_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    ObjectStore(tmp_path.as_uri()).put("epochs/1", b"record", if_absent=True)
    assert synced == [(tmp_path / name).stat().st_ino for name in ("kvtide/epochs/1", "kvtide/epochs", "kvtide")]


def test_a_file_system_that_cannot_sync_is_usable_but_a_failed_sync_is_an_error(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    store, code = ObjectStore(tmp_path.as_uri()), errno.EINVAL
    store.put("epochs/1", b"record", if_absent=True)
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        store.put("epochs/2", b"record", if_absent=True)


@pytest.mark.parametrize("cached", [False, True])
def test_a_folder_reads_any_range_with_or_without_the_page_cache(tmp_path, monkeypatch, cached):
    monkeypatch.setattr(bucket, "_is_cached", lambda fd, offset: cached)
    monkeypatch.setattr(vectors, "IO_BYTES", 10_000)
    store, data = ObjectStore(tmp_path.as_uri()), np.random.default_rng(0).bytes(50_001)
    store.put("object", data)
    buffers = [memoryview(bytearray(size)) for size in (1, 4096, 9000, 20_000, 5)]
    last_start = len(data) - sum(map(len, buffers))
    for start in 0, 77, 4096, last_start:
        assert store.read_into("object", start, buffers)
        assert b"".join(buffers) == data[start:][: len(data) - last_start]
    assert not store.read_into("object", last_start + 1, buffers)
    assert not store.read_into("object", 2 * len(data), buffers)

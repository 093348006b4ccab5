"""Objects of pages, in a folder and in SeaweedFS."""

import socket
import time
import traceback

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_128

from kvtide.core.host.arena_io import PIECE_BYTES
from kvtide.core.host.interfaces import Page
from kvtide.core.pages.keys import digest
from kvtide.core.pages.labels import label_of
from kvtide.core.protocol.store import Proposal, SharedKeys
from kvtide.memory.store import catalog
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.epoch_log import EpochLog
from kvtide.memory.store.pages import StorePages
from stores import ACCESS_KEY, SECRET_KEY

TTL_S = 3600


class Clocked(ObjectStore):
    ahead_s = 0

    def wall_s(self):
        return time.time() + self.ahead_s

    def monotonic_s(self):
        return time.monotonic() + self.ahead_s


def pages_of(seed, sizes):
    random = np.random.default_rng(seed)
    return {digest(b"%d %d" % (seed, at)): random.bytes(size) for at, size in enumerate(sizes)}


def write(store, pages, label=0, tenants=("",)):
    packed = store.pack([Page(key, label, memoryview(data)) for key, data in pages.items()], tenants)
    store.upload(packed)
    return packed[0].name.text


def refreshed(store, deletes=False):
    while store.refresh(deletes=deletes):
        pass
    return store


def reader(url):
    return refreshed(StorePages(ObjectStore(url), TTL_S))


def read(store, keys):
    found = store.find(list(keys), ())
    slots = [memoryview(bytearray(page.size)) for page in found]
    intact = store.read(found, slots)
    return {page.key: bytes(slot) for page, slot, good in zip(found, slots, intact, strict=True) if good}


def test_two_writers_and_a_newcomer_read_each_others_pages_of_any_size(url):
    one, two = reader(url), reader(url)
    shared, first, second = pages_of(0, [1, 4096, 70_001]), pages_of(1, [512] * 9), pages_of(2, [3 << 20])
    write(one, shared | first)
    write(two, shared | second)
    for store in refreshed(one), refreshed(two), reader(url):
        assert read(store, [*second, b"absent", *first, *shared]) == shared | first | second
        assert read(store, list(first)[::2]) == dict(list(first.items())[::2])
        assert store.usage()[0] == 13 and not store.counters["store_bad_objects"]


def test_a_page_keeps_its_tenant_where_tenants_have_other_numbers(tmp_path):
    pages = pages_of(0, [64])
    write(reader(tmp_path.as_uri()), pages, label_of(2, "salt", "lora"), ("", "ann", "bob"))
    assert reader(tmp_path.as_uri()).find(list(pages), ("", "bob"))[0].label == label_of(1, "salt", "lora")


@pytest.mark.parametrize("harm", ["truncated", "emptied", "altered", "swapped", "foreign", "deleted"])
def test_a_damaged_object_is_a_counted_miss_and_is_written_again(url, harm):
    bucket, early = ObjectStore(url), reader(url)
    harmed, other = pages_of(0, [4096] * 4), pages_of(1, [4096] * 4)
    name, other_name = write(early, harmed), write(early, other)
    content = bytes(bucket.get(name))
    bucket.delete(name)
    if harm != "deleted":
        instead = {
            "truncated": content[:-5000],
            "emptied": b"",
            "altered": content[:-1] + bytes([content[-1] ^ 1]),
            "swapped": bucket.get(other_name),
            "foreign": b"<html>" * 9000,
        }
        bucket.put(name, instead[harm])
    for store in early, reader(url):
        assert read(store, harmed).items() < harmed.items()
        assert store.counters["store_bad_objects"] == (harm != "deleted" or store is early)
        assert refreshed(store).due([*harmed, *other]) == list(harmed)
        assert read(store, other) == other
    write(early, harmed)
    assert read(early, harmed) == harmed


def test_objects_expire_by_their_own_writers_time_and_strangers_files_stay(url):
    buckets = Clocked(url), Clocked(url)
    brief, lasting = StorePages(buckets[0], 100), StorePages(buckets[1], 10_000)
    strangers = {"pages/notes.txt", "pages/00000001/1-2-3"}
    for name in strangers:
        buckets[0].put(name, b"not kvtide's")
    old, young = pages_of(0, [64]), pages_of(1, [64])
    write(brief, old)
    kept = write(lasting, young)
    for ahead_s, due, left in (0, {}, old | young), (60, old, old | young), (700, old, young):
        for bucket, store in zip(buckets, (brief, lasting), strict=True):
            bucket.ahead_s = ahead_s
            assert read(refreshed(store, deletes=True), old | young) == left
            assert store.due([*old, *young]) == list(due)
    assert set(buckets[0].names("pages")) == {kept, *strangers}


def test_a_sweep_finds_what_a_writer_with_a_wrong_clock_stored_and_what_others_deleted(tmp_path):
    bucket, behind = Clocked(tmp_path.as_uri()), Clocked(tmp_path.as_uri())
    store, behind.ahead_s = refreshed(StorePages(bucket, TTL_S)), -1500
    late, gone = pages_of(0, [64]), pages_of(1, [64])
    write(StorePages(behind, TTL_S), late)
    bucket.delete(write(store, gone))
    assert refreshed(store).due([*late, *gone]) == list(late)
    bucket.ahead_s = catalog.SWEEP_S + 1
    assert [page.key for page in refreshed(store).find([*late, *gone], ())] == list(late)


def test_the_catalog_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    bucket = Clocked(tmp_path.as_uri())
    writer, objects = StorePages(bucket, TTL_S), [pages_of(seed, [8] * 16) for seed in range(12)]
    for seed, pages in enumerate(objects):
        bucket.ahead_s = seed - 12
        write(writer, pages)
    for name, value in ("MAX_PAGES", 4 * (16 + catalog.OBJECT_PAGES)), ("NAMES_AT_A_TIME", 5), ("HEADERS_AT_A_TIME", 3):
        monkeypatch.setattr(catalog, name, value)
    store = refreshed(reader(tmp_path.as_uri()))
    assert [bool(read(store, pages)) for pages in objects] == [False] * 8 + [True] * 4
    present = set()
    for stored, keys in store.take_changes():
        present = present.union(keys) if stored else present.difference(keys)
    assert present == {key for pages in objects[8:] for key in pages}


def test_a_catalog_that_is_catching_up_does_not_list_the_store_again_for_each_batch_of_headers(tmp_path, monkeypatch):
    bucket, listed = ObjectStore(tmp_path.as_uri()), []
    monkeypatch.setattr(bucket, "wall_s", lambda: 900.0)
    writer = StorePages(bucket, TTL_S)
    for seed in range(8):
        write(writer, pages_of(seed, [8]))
    monkeypatch.setattr(catalog, "HEADERS_AT_A_TIME", 1)
    names = bucket.names
    monkeypatch.setattr(bucket, "names", lambda folder, after=None: listed.append(folder) or names(folder, after))
    assert refreshed(StorePages(bucket, TTL_S)).usage()[0] == 8
    assert listed == ["pages/00000001", "pages"]


def test_the_estimate_of_a_long_load_has_the_latency_of_each_of_its_pieces(tmp_path, monkeypatch):
    bucket, pages = ObjectStore(tmp_path.as_uri()), pages_of(0, [64])
    write(store := StorePages(bucket, TTL_S), pages)
    monkeypatch.setattr(bucket, "monotonic_s", iter([0, 2]).__next__)
    assert read(store, pages) == pages
    assert [store.estimate_s(size) for size in (64, 10 * PIECE_BYTES)] == [2, 20]


@pytest.mark.store
def test_throttling_is_ridden_out_and_an_outage_names_its_cause(s3_url, proxy):
    store, pages = reader(s3_url), pages_of(0, [4096] * 4)
    proxy.refuses = lambda method, path: len(proxy.requests) % 2
    write(store, pages)
    assert read(reader(s3_url), pages) == pages
    proxy.refuses = lambda method, path: True
    with pytest.raises(OSError, match="503 Service Unavailable, SlowDown"):
        read(store, pages)
    proxy.refuses = lambda method, path: False
    assert read(store, pages) == pages and not store.counters["store_bad_objects"]


@pytest.mark.store
@pytest.mark.parametrize("cause", ["403 Forbidden", "Connection refused"])
def test_an_error_shows_no_credentials(s3_url, proxy, monkeypatch, cause):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "-mistyped")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if cause == "Connection refused":
            endpoint = f"http://{ACCESS_KEY}:{SECRET_KEY}@127.0.0.1:{deaf.getsockname()[1]}"
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(OSError, match=cause) as raised:
            reader(s3_url)
    assert "kvtide-test" not in "".join(traceback.format_exception(raised.value))


def test_objects_are_written_as_the_manual_says(tmp_path):
    """So a change of the format fails here, and takes a new version."""

    def record(path, length=None):
        name, content = str(path.relative_to(tmp_path / "kvtide")), path.read_bytes()[:length]
        assert content[:16] == xxh3_128(name.encode() + content[16:]).digest()
        return msgpack.unpackb(content[16:])

    write(reader(tmp_path.as_uri()), {b"key": b"page"}, 1 << 32 | 7, ("", "ann"))
    (path,) = tmp_path.glob("kvtide/pages/*/*")
    written_ms, ttl_ms, header_bytes = map(int, path.name.split("-")[:3])
    assert (int(path.parent.name), ttl_ms) == (written_ms // 600_000, TTL_S * 1000)
    assert record(path, header_bytes) == [1, ["ann"], [b"key"], [4], [7], xxh3_128(b"keypage").digest()]
    assert path.read_bytes()[header_bytes:] == b"page"
    seed = SharedKeys(0, {("ann", 5, 4): 9}, b"", {})
    origin = EpochLog(ObjectStore(tmp_path.as_uri())).sync(Proposal(seed, {}, b"secret", {b"w": b"k"})).origin
    assert record(tmp_path / "kvtide/epochs/000000000001") == [1, origin, [["ann", 5, 4, 9]], b"secret", [[b"w", b"k"]]]

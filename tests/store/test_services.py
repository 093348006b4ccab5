"""Whole services with the checking engine, which verifies every byte that it is given, on one store."""

import shutil

import pytest

from kvtide_service import Cached, Client, Unavailable
from serving import Secrets, answer, kvtide, prompt, serve_checking, until
from stores import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.store

SIZES = "--device-tokens", 4096, "--host-size", "8MiB", "--metrics-listen", "127.0.0.1:0"


def cached(kv, tokens, **options):
    result = kv.generate(tokens, 8, **options)
    assert result.tokens == answer(tokens, 8)
    return result.cached


def reaches(kv, tokens, **options):
    until(lambda: kv.lookup(tokens, **options)[0].cached == Cached(store=len(tokens) // 32 * 32), 120)


def test_two_services_share_pages_tenants_and_invalidations_through_an_outage(s3_url, proxy, tmp_path):
    first, second = (Secrets(folder) for folder in (tmp_path / "first", tmp_path / "second") if not folder.mkdir())
    second.file.write_text("operator: {operator}\ntenants:\n  bob: {bob}\n  ann: {ann}\n".format(**second.tokens))
    store = "--store", s3_url, *SIZES
    with (
        serve_checking(*store, *first.flags, client=first.access("operator")) as one,
        serve_checking(*store, *second.flags, "--store-sync-s", 8, client=second.access("operator")) as two,
        Client(one.address, **first.access("ann")) as ann_one,
        Client(two.address, **second.access("ann")) as ann_two,
        Client(two.address, **second.access("bob")) as bob_two,
    ):
        kept, dropped, back, throttled = (prompt(seed, 257) for seed in range(4))
        for kv, tokens, salt in (ann_one, kept, None), (ann_one, dropped, "s"), (ann_one, throttled, None):
            for _ in range(2):
                kv.generate(tokens, 1, salt=salt)
        for _ in range(2):
            ann_two.generate(back, 1)
        for kv, tokens, salt in (ann_two, kept, None), (ann_two, dropped, "s"), (ann_one, back, None):
            reaches(kv, tokens, salt=salt)
            assert cached(kv, tokens, salt=salt) == Cached(store=256)
        assert cached(bob_two, kept) == Cached()
        assert two.metric("hit_tokens_total", tier="store") == 512 and not two.metric("hit_tokens_total", tier="disk")

        reaches(ann_two, throttled)
        proxy.refuses = lambda method, path: method == "GET" and "/pages/" in path
        assert cached(ann_two, throttled) == Cached()
        proxy.refuses = lambda method, path: False
        until(lambda: two.client.status().cache.missed_tokens["store_not_loaded"] == 256)

        ann_one.invalidate(salt="s")
        until(lambda: ann_two.lookup(dropped, salt="s")[0].cached == Cached())
        assert cached(ann_two, dropped, salt="s") == Cached()

        proxy.refuses = lambda method, path: True
        with pytest.raises(Unavailable, match=r"the store has not recorded.*SlowDown"):
            ann_one.invalidate(salt="t")
        assert "store" in {fault.part for fault in one.client.status().faults}
        assert cached(ann_one, back).device == 256
        until(lambda: not two.client.status().store.shares_epochs, 120)
        assert cached(ann_two, kept) == Cached()  # it came from the store, and is on the device
        proxy.refuses = lambda method, path: False
        until(lambda: (status := two.client.status()).store.shares_epochs and not status.faults, 120)
        assert cached(ann_two, throttled).device == 256
        shown = one.log + two.log + str(one.client.status()) + one.get("/metrics")
        assert ACCESS_KEY not in shown and SECRET_KEY not in shown


def test_a_disk_stays_valid_under_an_empty_store_and_a_new_service_hits_what_a_stopped_one_stored(tmp_path):
    disk = "--disk-path", tmp_path / "disk", "--disk-size", "16MiB", *SIZES
    store, tokens = ("--store", (tmp_path / "store").as_uri()), prompt(0, 257)
    with serve_checking(*disk) as served:
        served.client.generate(tokens, 1)
    with serve_checking(*disk, *store) as served:
        assert cached(served.client, tokens) == Cached(disk=256)  # and it is stopped before the pages have gathered
    with serve_checking(*SIZES, *store, "--events") as served:
        assert served.client.lookup(tokens)[0].cached == Cached(store=256)
        assert cached(served.client, tokens) == Cached(store=256)
        batch = next(iter(served.client.watch()))
        remote = [event for event in batch.events if event.locality == "REMOTE"]
        assert [(event.medium, list(event.token_ids)) for event in remote] == [("STORAGE", tokens[:256])]
        assert "store: 8 pages" in kvtide("status", served.address).stdout
        shutil.rmtree(tmp_path / "store")
        with pytest.raises(Unavailable, match=r"the store has not recorded.*is missing"):
            served.client.invalidate(salt="")

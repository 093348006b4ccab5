"""A scrape of many series."""

import asyncio
from urllib.request import urlopen

from prometheus_client import CollectorRegistry, Gauge, disable_created_metrics, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvtide_service.coordinator.observe.exposition import exposition
from kvtide_service.coordinator.observe.health import HttpProbes
from kvtide_service.coordinator.observe.tenant_metrics import TenantMetrics
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net import listeners
from kvtide_service.settings.config import Settings


def test_a_scrape_is_what_prometheus_client_would_write_and_lets_others_run():
    registry = CollectorRegistry()
    Gauge("empty", "None\nyet.", ["number"], registry=registry)
    large = Gauge("large", "Two\nlines.", ["number"], registry=registry)
    for number in range(3000):
        large.labels(number).set(number)

    async def scrape_beside_another_task():
        scrape, turns = asyncio.create_task(exposition(registry)), 0
        while not scrape.done():
            turns += 1
            await asyncio.sleep(0)
        return scrape.result(), turns

    text, turns = asyncio.run(scrape_beside_another_task())
    assert text == generate_latest(registry) and turns > 10


def test_each_family_of_many_tenants_comes_once_with_all_of_them():
    disable_created_metrics()
    weights = dict.fromkeys(["operator", *map(str, range(70))], 1.0)
    text = asyncio.run(exposition(TenantMetrics(Runtime(Settings.load({"engine": "none"}), weights))))
    families = list(text_string_to_metric_families(text.decode()))
    assert len(families) == len({family.name for family in families}) == 7
    assert all({sample.labels["tenant"] for sample in family.samples} == weights.keys() for family in families)


def test_a_scrape_may_take_longer_than_a_handshake(monkeypatch):
    async def scrape():
        listener = listeners.listen(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/metrics"
        with HttpProbes(Runtime(Settings.load({"engine": "none"}), {"operator": 1.0})).serving(listener):
            return await asyncio.to_thread(lambda: urlopen(url, timeout=60).read())

    monkeypatch.setattr(listeners, "HANDSHAKE_S", 0)
    assert b"kvtide_ready 0.0" in asyncio.run(scrape())

"""The records of leases, and the tenants' metrics: the real runtime, with an engine's reports and no processes."""

import asyncio
import re
import time
from types import SimpleNamespace

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol import connector
from kvtide.core.protocol.lease import lease_tag
from kvtide.core.protocol.request import new_request
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.leases import LeaseMethods
from kvtide_service.coordinator.api.records import RecordMethods
from kvtide_service.coordinator.observe import history
from kvtide_service.coordinator.observe.readers import reading_records
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.settings.config import Settings
from manual import PAGES

BLOCK, PAGE = 16, 1024
SERVED = connector.ModelInfo(
    "model", b"weights", connector.Paging((("full", None, PAGE),), BLOCK, "fp16", 4096, 1000), "cpu"
)
ANN = Caller("ann", SimpleNamespace(time_remaining=lambda: None))
TOKENS = np.arange(100, dtype=np.uint32)


class Site:
    def __init__(self):
        settings = Settings.load({"engine": "none", "tenant_metrics": True})
        self.runtime = Runtime(settings, {"operator": 1, "ann": 1})
        self.runtime.core.serve("model", Footprint(SERVED.paging.layout()))
        self.runtime.core.add_host("node", 1)
        self.runtime.state = "serving"
        self.requests, self.records = LeaseMethods(self.runtime), RecordMethods(self.runtime)
        self.say(connector.EngineHello(1, SERVED, "engine", 0, 100 * PAGE, 512))
        self.report()

    def say(self, message):
        self.runtime.core.handle("node", connector.Relayed(0, message, 0), time.monotonic())

    def report(self, rows=(), events=()):
        self.say(connector.EngineReport(connector.Load.of(list(rows), 0, 0, 0, paused=False), list(events), [], {}, {}))

    async def admit(self):
        """Return a lease, and the event by which its engine will say that it has started its request."""
        lease = await self.requests.Admit(pb.AdmitRequest(prompt={"token_ids": TOKENS.tolist()}, max_new_tokens=9), ANN)
        request, tag = (
            new_request(1, TOKENS, 9, b"root", BLOCK, reuse=True),
            lease_tag(lease.request_id, lease.cache_salt),
        )
        return lease, connector.RequestStarted(request, lease.cache_salt, "", 32, 16, 0, lease_tag=tag)

    async def release(self, lease):
        await self.requests.Release(pb.LeaseId(lease_id=lease.lease_id), ANN)

    async def explain(self, lease):
        return (await self.records.Explain(pb.ExplainRequest(request_id=lease.request_id), ANN)).requests[0]

    def families(self):
        page = generate_latest(self.runtime.request_log.registry).decode()
        return [family for family in text_string_to_metric_families(page) if family.name.startswith("kvtide_tenant")]

    def metric(self, name, **labels):
        samples = (sample for family in self.families() for sample in family.samples)
        (value,) = (s.value for s in samples if (s.name, s.labels) == (f"kvtide_tenant_{name}", labels))
        return value


def test_an_open_lease_shows_how_far_its_engine_has_come():
    async def main():
        site = Site()
        lease, started = await site.admit()
        queued = await site.explain(lease)
        assert (queued.state, queued.waits_for, queued.HasField("started_s")) == ("leased", "engine", False)
        site.report([(100, 0, 9, True, 64, started.lease_tag)], [started])
        prefilling = await site.explain(lease)
        assert prefilling.HasField("started_s") and not (prefilling.waits_for or prefilling.HasField("first_token_s"))
        assert (prefilling.hit_tokens["host"], prefilling.cached_tokens) == (16, 48)
        assert prefilling.missed_tokens == {"never_seen": 52}
        site.report([(100, 1, 8, True, 100, started.lease_tag)])
        assert (await site.explain(lease)).first_token_s >= prefilling.started_s > 0

    asyncio.run(main())


def test_a_lease_counts_for_its_tenant_once_its_engine_has_reported_even_after_its_release():
    async def main():
        site = Site()
        with reading_records(site.runtime):
            lease, started = await site.admit()
            assert site.metric("open_requests", tenant="ann", state="leased") == 1
            await site.release(lease)
            site.runtime.request_log.history.flush(ended_by_s=0)
            assert site.metric("requests_total", tenant="ann", outcome="released") == 0
            site.report(events=[started, connector.RequestFinished(1, 7, False, [])])
            site.runtime.request_log.history.flush(ended_by_s=0)
            ended = await site.explain(lease)
            assert (ended.generated_tokens, ended.first_token_s) == (7, ended.elapsed_s)
            await site.release((await site.admit())[0])  # its request never reaches the engine
        assert site.metric("requests_total", tenant="ann", outcome="released") == 2
        assert site.metric("hit_tokens_total", tenant="ann", tier="host") == 16
        names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
        assert [site.metric(name, tenant="ann") for name in names] == [100, 7, 1]
        assert [site.metric(name, tenant="operator") for name in names] == [0, 0, 0]
        served = {one.name + "_total" * (one.type == "counter") for one in site.families()}
        table = PAGES["operations"].read_text().partition("| after `kvtide_tenant_`")[2].partition("\n\n")[0]
        documented = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
        assert {f"kvtide_tenant_{name}" for name in documented} == {n for n in served if not n.endswith("_created")}

    asyncio.run(main())


def test_only_the_latest_records_are_kept_and_nothing_else_of_an_ended_lease(monkeypatch):
    async def main():
        site, leases = Site(), []
        for _ in range(5):
            leases.append((await site.admit())[0])
            await site.release(leases[-1])
        kept = site.runtime.request_log.history
        kept.flush()
        assert [record.request_id for record in kept.records] == [lease.request_id for lease in leases[2:]]
        assert not any(vars(site.runtime.core.registry.runs).values())

    monkeypatch.setattr(history, "KEPT_RECORDS", 3)
    asyncio.run(main())


def test_a_lease_avoids_the_engines_that_it_is_told_to():
    async def main():
        site = Site()
        hello = connector.EngineHello(2, SERVED, "other", 0, 100 * PAGE, 512)
        for message in hello, connector.EngineReport(connector.Load(), [], [], {}, {}):
            site.runtime.core.handle("node", connector.Relayed(1, message, 0), time.monotonic())
        for avoided, left in ("engine", "other"), ("other", "engine"), ("other", "engine"):
            request = pb.AdmitRequest(prompt={"token_ids": [1]}, max_new_tokens=1, avoid_engines=[avoided, "unknown"])
            assert (await site.requests.Admit(request, ANN)).address == left

    asyncio.run(main())

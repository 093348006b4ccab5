"""The metrics of `--tenant-metrics`. A request or a lease counts in them when it ends."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtide.core.coordinator.hit_stats import TIERS
from kvtide_service.coordinator.observe.records import LEASE_OUTCOMES, OPEN_STATES, Facts, Record, state_of
from kvtide_service.coordinator.observe.request_log import OUTCOMES
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.logs import WAIT_BUCKETS_S

GROUP_TENANTS = 32  # whose series are collected at once. A tenant has some sixty


class TenantMetrics(Collector):
    """A tenant's name comes from the tokens file, so no client can add a series."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._groups: list[_Group] = []
        self._group_of: dict[str, _Group] = {}

    def count(self, record: Record, facts: Facts) -> None:
        (self._group_of.get(record.tenant) or self._add(record.tenant)).count(record, facts)

    def collect(self) -> Iterator[Metric]:
        """Yield each family in parts, a group at a time, as `exposition` takes them."""
        for tenant in self._runtime.core.shares:
            if tenant not in self._group_of:
                self._add(tenant)
        calls = self._runtime.calls.by_handle.values()
        counts = Tally((call.tenant, state_of(call.entry)) for call in calls if call.entry)
        groups = list(self._groups)
        for group in groups:
            group.add_series()
            yield group.open_requests(counts)
        for parts in zip(*(group.families for group in groups), strict=True):
            for part in parts:
                yield from part.collect()

    def _add(self, tenant: str) -> "_Group":
        if len(self._group_of) % GROUP_TENANTS == 0:
            self._groups.append(_Group())
        group = self._group_of[tenant] = self._groups[-1]
        group.tenants.append(tenant)
        return group


class _Group:
    """The series of a few tenants."""

    def __init__(self) -> None:
        self.tenants: list[str] = []
        self._with_series = 0  # the first so many of them

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvtide_tenant_{name}", text, ["tenant", *labels], registry=None)

        def waits(name: str, text: str) -> Histogram:
            return Histogram(f"kvtide_tenant_{name}_seconds", text, ["tenant"], buckets=WAIT_BUCKETS_S, registry=None)

        self._requests = counter("requests", "Requests and leases that have ended or were refused.", "outcome")
        self._hit = counter("hit_tokens", "Prompt tokens found in the cache.", "tier")
        self._prompt = counter("prompt_tokens", "Prompt tokens of the requests that started.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._queue_wait = waits("queue_wait", "From a request's arrival to its first start.")
        self._first_token = waits("time_to_first_token", "From a request's arrival to its first token.")
        self._by_tenant_alone = self._prompt, self._generated, self._queue_wait, self._first_token
        self.families = self._requests, self._hit, *self._by_tenant_alone

    def count(self, record: Record, facts: Facts) -> None:
        tenant = record.tenant
        self._requests.labels(tenant, record.outcome).inc()
        if record.is_lease and not record.run:
            return  # on a hosted rank, the request that takes its room counts for itself
        if "started_s" in facts:
            self._queue_wait.labels(tenant).observe(facts["started_s"])
            self._prompt.labels(tenant).inc(facts["prompt_tokens"])
            self._generated.labels(tenant).inc(facts["generated_tokens"])
            for tier, tokens in facts["hit_tokens"].items():
                self._hit.labels(tenant, tier).inc(tokens)
        if "first_token_s" in facts:
            self._first_token.labels(tenant).observe(facts["first_token_s"])

    def open_requests(self, counts: Tally[tuple[str, str]]) -> Metric:
        gauge = GaugeMetricFamily("kvtide_tenant_open_requests", "Open requests.", labels=["tenant", "state"])
        for tenant in self.tenants:
            for state in OPEN_STATES:
                gauge.add_metric([tenant, state], counts[tenant, state])
        return gauge

    def add_series(self) -> None:
        """Each series exists from the start, or its first increase would be lost to a rate."""
        for tenant in self.tenants[self._with_series :]:
            for outcome in (*OUTCOMES, *LEASE_OUTCOMES.values()):
                self._requests.labels(tenant, outcome)
            for tier in TIERS:
                self._hit.labels(tenant, tier)
            for family in self._by_tenant_alone:
                family.labels(tenant)
        self._with_series = len(self.tenants)

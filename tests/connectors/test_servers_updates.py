"""Real `vllm serve` replicas whose weights are updated in place, with vLLM's own calls alone."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from benchmarks.peers.vllm_server import OWN_PROCESS, Server

from connectors.service import host_pid, serve_engines, settled, socket_name, stopped
from connectors.tiny_models import CACHED, FLAGS, Tiny, fresh, has_stored
from serving import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = [Tiny.random(tmp_path_factory.mktemp("weights"), "llama", seed) for seed in range(3)]
    with ExitStack() as stack:
        served = stack.enter_context(serve_engines(socket_name(), "--metrics-listen", "127.0.0.1:0"))

        def start(model, *flags):
            return stack.enter_context(Server(served.socket, *FLAGS, *flags, model=model.folder))

        servers = start(models[0], *OWN_PROCESS), start(models[0])
        first, second = (server.wait_ready() for server in servers)
        until(lambda: len(served.client.status().ranks) == 2)
        yield SimpleNamespace(served=served, models=models, first=first, second=second, start=start)
        for server in servers:
            print(server.log)  # which pytest shows if a test fails


@pytest.fixture
def old(site):
    """The weights that both replicas have when a test begins."""
    for server in site.first, site.second:
        server.reload_weights(site.models[0].folder)
    return site.models[0]


def store(site, model, server, prompt):
    before = settled(site.served)
    assert model.cached_by(server, prompt) == 0
    has_stored(site.served, before)
    return prompt


def wait_for_report(site, prompt):
    """Until the engine that has run this prompt has reported its blocks and its end, which the host tier precedes."""
    until(lambda: any(hit.cached.device == CACHED for hit in site.served.client.lookup(prompt)))
    site.served.wait_idle()


def with_a_reset(server, model):
    server.reload_weights(model.folder)
    server.forget()


def within_a_pause(server, model):
    server.post("/pause")
    server.reload_weights(model.folder)
    server.post("/resume")


def test_default_flags_add_no_setting_to_the_keys(site):
    assert "kvtide shares this engine's KV only" not in site.first.log + site.second.log


@pytest.mark.parametrize("update", [with_a_reset, within_a_pause])
def test_replicas_are_updated_one_after_the_other_stay_in_admit_and_share_again(site, old, update):
    first, second, new, kv = site.first, site.second, site.models[1], site.served.client
    earlier, later = store(site, old, first, fresh()), fresh()
    assert all(old.answer(prompt) != new.answer(prompt) for prompt in (earlier, later))
    changes = first.metric("vllm:kvtide_weight_changes_total")

    update(first, new)
    store(site, new, first, earlier)
    store(site, new, first, later)
    assert old.cached_by(second, earlier) == CACHED
    assert old.cached_by(second, later) == 0
    only_new, only_old = store(site, new, first, fresh()), store(site, old, second, fresh())
    for prompt in only_new, only_old:
        wait_for_report(site, prompt)
    assert len({rank.weights for rank in kv.status().ranks}) == 2
    for server, prompt in (first, only_new), (second, only_old):
        lease = kv.admit(prompt, 1)
        kv.release(lease)
        assert (lease.address, lease.cached.device) == (server.address, CACHED)

    update(second, new)
    assert [new.cached_by(second, prompt) for prompt in (earlier, later, only_new)] == [CACHED] * 3
    assert new.cached_by(first, store(site, new, second, only_old)) == CACHED
    until(lambda: len({rank.weights for rank in kv.status().ranks}) == 1)
    assert len(kv.status().ranks) == 2
    assert first.metric("vllm:kvtide_weight_changes_total") == changes + 1
    assert "vLLM's weights have changed" in first.log


@pytest.mark.parametrize("path", ["/pause", "/pause?mode=keep", "/reset_prefix_cache?reset_external=true"])
def test_a_pause_or_a_reset_of_the_connector_loses_no_hit(site, old, path):
    prompt = store(site, old, site.first, fresh())
    site.first.post(path)
    site.first.post("/resume")
    assert old.cached_by(site.first, prompt) == CACHED
    assert old.cached_by(site.second, store(site, old, site.first, fresh())) == CACHED


def test_an_update_with_no_reset_while_a_request_runs_leaves_nothing_of_the_old_weights(site, old):
    first, second, new = site.first, site.second, site.models[2]
    finished, running = store(site, old, first, fresh()), fresh()
    generated_before = first.metric("vllm:generation_tokens_total")
    with first.open(running, 1900, stream=True) as stream:
        pieces = (json.loads(line[6:])["choices"][0]["token_ids"] for line in stream if line.startswith(b"data: {"))
        tokens = running + next(pieces)
        first.reload_weights(new.folder)
        updated_at = len(running) + first.metric("vllm:generation_tokens_total") - generated_before
        assert new.cached_by(first, finished) == 0
        while len(tokens) < updated_at + 64:
            tokens += next(pieces)
    assert CACHED <= old.cached_by(second, tokens) <= updated_at + 16
    store(site, new, first, tokens)
    second.reload_weights(new.folder)
    assert new.cached_by(second, tokens) >= CACHED


def test_vllms_metrics_have_the_connectors_bytes_and_times(site, old):
    def counted(server, way):
        server.generate([1], 1)  # a step, in which the copies that have ended are counted
        return [server.metric(f"vllm:kvtide_{way}_{unit}_total") for unit in ("bytes", "seconds")]

    prompt, page_bytes = fresh(), site.served.client.status().bytes_per_token * 16
    before = counted(site.first, "store"), counted(site.second, "load")
    assert old.cached_by(site.second, store(site, old, site.first, prompt)) == CACHED
    until(lambda: counted(site.first, "store")[0] >= before[0][0] + 7 * page_bytes)  # the answer fills one more block
    after = counted(site.first, "store"), counted(site.second, "load")
    assert [now[0] - then[0] for then, now in zip(before, after, strict=True)] == [7 * page_bytes, 6 * page_bytes]
    assert all(now[1] > then[1] for then, now in zip(before, after, strict=True))


def test_the_services_metrics_have_the_figures_of_status(site, old):
    assert old.cached_by(site.second, store(site, old, site.first, fresh())) == CACHED
    site.second.generate([1], 1)

    def agree():
        status, metric = site.served.client.status(), site.served.metric
        prompt_tokens = sum(status.cache.hit_tokens.values()) + sum(status.cache.missed_tokens.values())
        loaded = {rank.rank: rank.counters["onboard_bytes"] for rank in status.ranks}
        rank = max(loaded, key=loaded.get)
        return (
            metric("hit_tokens_total", tier="host") == status.cache.hit_tokens["host"] >= CACHED
            and metric("prompt_tokens_total") == prompt_tokens
            and metric("transfer_bytes_total", rank=str(rank), direction="onboard") == loaded[rank] > 0
        )

    until(agree)


@pytest.mark.parametrize("outage", ["paused", "stopped reporting"])
def test_a_paused_or_frozen_replica_gets_no_leases_and_keeps_those_that_it_has(site, old, outage):
    kv = site.served.client

    def first():
        return next(rank for rank in kv.status().ranks if rank.address == site.first.address)

    prompt = store(site, old, site.first, fresh())
    wait_for_report(site, prompt)
    leases = [kv.admit(prompt, 1, ttl=120)]
    assert leases[0].address == site.first.address
    with ExitStack() as stack:
        if outage == "paused":
            site.first.post("/pause")
            stack.callback(site.first.post, "/resume")
        else:
            stack.enter_context(stopped(first().pid))
        until(lambda: outage in first().unavailable)
        leases += [kv.admit(fresh(), 1, ttl=120) for _ in range(4)]
        assert {lease.address for lease in leases[1:]} == {site.second.address}
    until(lambda: not first().unavailable)
    with stopped(host_pid(site.served)):
        until(lambda: first().unavailable)
    until(lambda: not any(rank.unavailable for rank in kv.status().ranks))
    for lease in leases:
        assert kv.renew(lease).rank == lease.rank
        kv.release(lease)


def test_a_replica_that_starts_from_the_updated_files_shares_with_one_updated_in_place(site, old):
    new = site.models[1]
    with_a_reset(site.first, new)
    prompt = store(site, new, site.first, fresh())
    with site.start(new).wait_ready() as restarted:
        assert new.cached_by(restarted, prompt) == CACHED
        assert new.cached_by(site.first, store(site, new, restarted, fresh())) == CACHED

"""vLLM's `session_id` and `kv_hints`, from its real scheduler to the real service."""

import math
from types import SimpleNamespace

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from connectors.modelless import BLOCK
from connectors.vllm_rig import fresh
from kvtide.core.protocol.connector import Hint
from kvtide_service.connectors.vllm.hints import MAX_HINTS, hints_of
from serving import until


def envelope(kind, version="1.0", **payload):
    return KvHintsEnvelope("0.1", "message", [KvHintAction("action", kind, version, payload)])


@pytest.mark.parametrize(
    ("hints", "expected"),
    [
        (envelope("cpu.retain"), [Hint("retain", "task", 300)]),
        (envelope("cpu.retain", lease_id="other", ttl_s=10**400), [Hint("retain", "other", 3600)]),
        (envelope("cpu.release"), [Hint("release", "task")]),
        (envelope("cpu.invalidate", lease_id="other"), [Hint("invalidate", "other")]),
        (envelope("cpu.invalidate", scope="request"), [Hint("invalidate")]),
        (KvHintsEnvelope("0.1", "", envelope("cpu.release").actions * 99), [Hint("release", "task")] * MAX_HINTS),
        (KvHintsEnvelope("0.2", "", envelope("cpu.release").actions), []),
        *((envelope("cpu.retain", ttl_s=bad), []) for bad in (0, True, "9", math.nan)),
        *((envelope("cpu.release", lease_id=bad), []) for bad in ("", 7, "x" * 257, "\ud800")),
        *((envelope("cpu.invalidate", **bad), []) for bad in ({}, {"scope": "all"})),
        (envelope("cpu.retain", version="2"), []),
        (envelope("gpu.retain"), []),
    ],
)
def test_only_well_formed_hints_for_a_host_tier_are_read(hints, expected):
    assert list(hints_of(SimpleNamespace(session_id="task", kv_hints=hints))) == expected


def test_a_session_is_retained_until_its_own_salt_releases_it(served, start):
    def run(kind, salt, blocks):
        engine.run(fresh(blocks * BLOCK + 5), session_id="task", cache_salt=salt, kv_hints=envelope(kind))

    engine = start()
    run("cpu.retain", "hers", 10)
    run("cpu.release", "his", 1)
    run("cpu.retain", "his", 3)
    until(lambda: served.metric("retained_blocks") == 13)
    run("cpu.release", "hers", 1)
    until(lambda: served.metric("retained_blocks") == 3)
    served.client.invalidate(salt="his")


def test_a_broken_prefix_is_counted_for_a_request_with_no_lease_and_reported_in_a_lease(served, start):
    def lost_tokens():
        return served.client.status().cache.missed_tokens["prefix_break"] - before

    engine, tokens = start(), fresh(40 * BLOCK + 5)
    before = served.client.status().cache.missed_tokens["prefix_break"]
    engine.run(tokens)
    engine.run([*tokens[:20], 1, 2, *tokens[20:]])
    until(lambda: lost_tokens() == 39 * BLOCK)
    lease = served.client.admit(third := [*tokens[:20], 3, 4, *tokens[20:]], 1)
    assert lease.prefix_break == (20, 39 * BLOCK, True)
    engine.run(third)
    served.client.release(lease)
    until(lambda: lost_tokens() == 2 * 39 * BLOCK)

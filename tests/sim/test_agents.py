"""Conversations in a closed loop: finding them in a trace, and replaying them."""

import json
from dataclasses import replace

import pytest

from kvtide.core.config import RankConfig
from kvtide.errors import InputError
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import DEADLOCK_S, Replay
from kvtide.sim.traces import Selection, TraceRequest, load_trace
from kvtide.sim.workload import Workload, agent_turns
from kvtide.sim.world import CostModel, World
from simulated import LAYOUT

STEP_A_SECOND = CostModel(step_s=1, prefill_tokens_per_s=1e12)


def replay(workload, cost=STEP_A_SECOND, **cluster):
    config = ClusterConfig(
        RankConfig(LAYOUT, LAYOUT.bytes_for(4096), max_prefill_tokens=512), 1, **{"host_bytes": 0} | cluster
    )
    return Replay(Cluster(config, World(cost)), workload).run()


def turns(conversation, *thinks_s, output_tokens=4):
    return [TraceRequest(0, 64, output_tokens, conversation, conversation=conversation, think_s=s) for s in thinks_s]


def test_a_turn_follows_the_answer_and_the_think_time_and_an_agent_then_takes_the_next_conversation():
    outcome = replay(Workload(turns(0, 0, 10) + turns(1, 0, 100) + turns(2, 0, 20, 30), agents=2))
    assert (outcome.finished, outcome.conversations) == (7, 3)
    assert outcome.conversation_s.median == pytest.approx(3 * 4 + 50, abs=0.1)
    assert outcome.conversation_s.max == pytest.approx(2 * 4 + 100, abs=0.1)
    assert outcome.requests_per_s == pytest.approx(7 / 108, rel=0.01)
    assert outcome.hit_rate > 0.25


def test_the_first_token_comes_after_every_chunk_of_the_prefill():
    cost = CostModel(step_s=0.001, prefill_tokens_per_s=100)
    outcome = replay(Workload([TraceRequest(0, 3000, 500)]), cost)
    assert outcome.first_token_s.max == pytest.approx(30, rel=0.01)


def test_a_long_pause_and_a_long_wait_are_not_taken_for_a_wedge():
    paused = replay(Workload(turns(0, 0, 3 * DEADLOCK_S, 0), agents=1))
    one_at_a_time = [TraceRequest(0, 4000, 30, serial) for serial in range(2)]
    waited = replay(Workload(one_at_a_time), replace(STEP_A_SECOND, step_s=30))
    assert (paused.finished, paused.wedged, waited.finished, waited.wedged) == (3, False, 2, False)
    assert waited.queue_wait_s.max > DEADLOCK_S


def test_an_agent_goes_on_after_a_turn_that_is_refused_or_times_out():
    requests = turns(0, 0, output_tokens=5000) + turns(0, 0, output_tokens=50) + turns(0, 0)
    outcome = replay(Workload(requests, agents=1, timeout_s=10))
    assert (outcome.refused, outcome.timed_out, outcome.finished, outcome.conversations) == (1, 1, 1, 1)


@pytest.mark.parametrize(
    ("hints", "expected"), [(False, [("", False)] * 3), (True, [("7", False), ("7", True), ("8", True)])]
)
def test_turns_carry_hints_only_if_asked_to(hints, expected):
    cluster, seen = Cluster(ClusterConfig(RankConfig(LAYOUT, LAYOUT.bytes_for(512)), 1, 0), World(CostModel())), []
    submit = cluster.model.submit
    cluster.model.submit = lambda entry: seen.append((entry.session, entry.ends_session)) or submit(entry)
    Replay(cluster, Workload(turns(7, 0, 0) + turns(8, 0), agents=1, session_hints=hints)).run()
    assert seen == expected


def test_a_synthetic_turn_begins_with_the_prompt_before_it():
    first, second, third, other, *_ = agent_turns(2, 3, 400, 10, max_think_s=5)
    assert [turn.prompt_tokens for turn in (first, second, third)] == [200, 300, 400]
    assert (third.prompt(1000)[:300] == second.prompt(1000)).all()
    assert (other.prompt(1000) != first.prompt(1000)).mean() > 0.9


def selected(tmp_path, name, records, **selection):
    """Each conversation's turns, as (prompt tokens, think time)."""
    (tmp_path / name).write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in records))
    trace = load_trace(tmp_path / name, token_s=0.5, selection=Selection(**selection))
    conversations = Workload(trace.requests, agents=1).conversations()
    return [[(turn.prompt_tokens, turn.think_s) for turn in turns] for turns in conversations]


def weka(*entries):
    return {"block_size": 64, "requests": list(entries)}


def entry(t, tokens, think_time=None):
    return {"t": t, "in": tokens, "out": 2, "hash_ids": list(range(tokens // 64)), "think_time": think_time}


WEKA = [
    weka(entry(0, 100, 9), {"t": 1, "requests": [entry(0, 70), entry(5, 80, 3)]}, entry(90, 200, 80), entry(99, 300)),
    weka(entry(0, 110), entry(1, 999, 0), entry(2, 120, 0)),
]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, [[(100, 0), (200, 80), (300, 8)], [(70, 0), (80, 3)], [(110, 0), (999, 0), (120, 0)]]),
        ({"subagents": False, "max_turns": 2, "max_think_s": 60}, [[(100, 0), (200, 60)], [(110, 0), (999, 0)]]),
        ({"max_tokens": 301}, [[(100, 0), (200, 80)], [(70, 0), (80, 3)], [(110, 0)]]),
        ({"max_tokens": 302, "min_turns": 3}, [[(100, 0), (200, 80), (300, 8)]]),
        ({"conversations": 1}, [[(100, 0), (200, 80), (300, 8)]]),
    ],
)
def test_wekas_conversations_are_selected_and_cut(selection, expected, tmp_path):
    assert selected(tmp_path, "weka.jsonl", WEKA, **selection) == expected


def test_reading_stops_soon_after_the_last_conversation_that_is_needed(tmp_path):
    assert len(selected(tmp_path, "weka.jsonl", [*WEKA, "not JSON"], conversations=2)) == 2


def test_sessions_are_conversations_with_their_delays(tmp_path):
    rows = [("a", None), ("b", None), ("a", 1500), ("b", None)]
    records = [{"session_id": name, "delay": delay, "input_length": 10, "output_length": 2} for name, delay in rows]
    assert selected(tmp_path, "aiperf.jsonl", records) == [[(10, 0), (22, 1.5)], [(10, 0), (22, 0)]]


def test_prefixes_tell_conversations_apart_that_share_a_system_prompt(tmp_path):
    prompts = [[0, 1, 90], [0, 91], [0, 2, 92], [0, 1, 3, 93], [0, 2, 94], [0, 2, 4, 95], [0, 1, 5, 96]]
    records = [
        {"timestamp": 10_000 * at, "input_length": 512 * len(ids) - 500 + at, "output_length": 2, "hash_ids": ids}
        for at, ids in enumerate(prompts)
    ]
    found = [[(tokens % 512 - 12, s) for tokens, s in turns] for turns in selected(tmp_path, "m.jsonl", records)]
    assert found == [[(0, 0), (3, 29)], [(1, 0)], [(2, 0), (4, 19), (5, 9)], [(6, 0)]]


def test_a_trace_without_conversations_is_refused(tmp_path):
    with pytest.raises(InputError, match="neither sessions nor block ids"):
        selected(tmp_path, "azure.csv", ["TIMESTAMP,ContextTokens,GeneratedTokens", "2024-05-01 09:30:00,400,50"])
    with pytest.raises(InputError, match="4 or more turns"):
        selected(tmp_path, "weka.jsonl", WEKA, min_turns=4)

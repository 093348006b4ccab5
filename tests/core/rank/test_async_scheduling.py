"""A step can be scheduled before the last one is committed."""

import numpy as np

from kvtide.core.batch import Sampled
from kvtide.core.config import RankConfig
from kvtide.core.protocol.rank import Cancel, Finished, Offer, Pause, Suspended
from kvtide.core.protocol.request import new_request
from kvtide.core.rank.scheduler import Rank
from simulated import BLOCK, LAYOUT, TOKEN_BYTES, Sim, tokens

STOP = 7


def rank_with_request(max_new_tokens, **settings):
    rank = Rank(RankConfig(LAYOUT, 256 * TOKEN_BYTES, max_batch_size=1, async_scheduling=True, **settings), 1)
    offer(rank, 1, max_new_tokens)
    return rank


def offer(rank, handle, max_new_tokens):
    request = new_request(handle, tokens(handle, 10), max_new_tokens, bytes(32), BLOCK, reuse=True)
    rank.handle(Offer(request._replace(stop_tokens=(STOP,)), handle))


def commit(rank, batch, token):
    return rank.commit(batch, Sampled(np.ones(1, np.int64), np.array([token], np.uint32))).tokens.tolist()


def events(actions, kind):
    return [event for event in actions.report.events if isinstance(event, kind)] if actions.report else []


def test_a_decoding_row_runs_ahead_with_a_placeholder_but_not_past_its_cap():
    rank = rank_with_request(2)
    first, second = rank.schedule(0).batch, rank.schedule(0).batch
    assert not first.placeholders[0] and second.placeholders[0]
    assert (second.starts.tolist(), second.counts.tolist()) == ([10], [1])
    assert commit(rank, first, 1) == [1]
    assert rank.schedule(0).batch is None
    assert commit(rank, second, 2) == [2]
    assert events(rank.poll(), Finished) == [Finished(1, "length", 2)]


def test_a_row_with_drafts_waits_for_the_commit():
    rank = rank_with_request(9, draft_tokens=2)
    first = rank.schedule(0).batch
    assert rank.schedule(0).batch is None
    commit(rank, first, 1)
    assert rank.schedule(0).batch.starts.tolist() == [10]


def test_the_step_after_a_stop_token_is_dropped():
    rank = rank_with_request(9)
    first, second = rank.schedule(0).batch, rank.schedule(0).batch
    assert commit(rank, first, STOP) == [STOP]
    assert commit(rank, second, 2) == []
    assert events(rank.poll(), Finished) == [Finished(1, "stop", 1)]
    assert rank.pool.usage().held == 0


def test_a_cancelled_requests_token_does_not_go_to_the_next_request_in_its_row():
    rank = rank_with_request(9)
    first = rank.schedule(0).batch
    rank.handle(Cancel(1))
    offer(rank, 2, 9)
    second = rank.schedule(0).batch
    assert second.rows.tolist() == first.rows.tolist() and not second.placeholders[0]
    assert commit(rank, first, 1) == []
    assert commit(rank, second, 2) == [2]


def test_a_pause_waits_for_the_step_in_flight():
    rank = rank_with_request(9)
    first = rank.schedule(0).batch
    rank.handle(Pause(1))
    actions = rank.schedule(0)
    assert actions.batch is None and not events(actions, Suspended)
    commit(rank, first, 1)
    (suspended,) = events(rank.schedule(0), Suspended)
    assert (suspended.request.generated, suspended.request.computed) == (1, 10)


def test_answers_that_outgrow_the_pool_are_right_and_nothing_is_recomputed():
    sim = Sim(256, 4096, async_scheduling=True)
    clients = [sim.submit(tokens(seed, 8), 100, stops=(1000,)) for seed in range(6)]
    sim.calm()
    assert all(len(client.tokens) == 100 for client in clients)
    assert sim.total("suspensions") and not sim.total("recomputed_tokens")
    assert sim.total("placeholders") > 0.9 * 600

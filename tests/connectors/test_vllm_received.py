"""The connector in a MultiConnector, beside one that loads KV from a prefill server."""

import pytest

from connectors.modelless import BLOCK, FULL, STATE, WINDOW
from connectors.vllm_rig import fresh, landed, stored

ALL = 10 * BLOCK
RECEIVER = {"kv_connector": "Receiver", "kv_connector_module_path": "connectors.greeter", "kv_role": "kv_both"}


@pytest.fixture(params=["kvtide first", "kvtide last"])
def beside(request, start):
    def configure(config):
        transfer = config.kv_transfer_config
        names = "kv_connector", "kv_connector_module_path", "kv_role", "kv_connector_extra_config"
        both = [{name: getattr(transfer, name) for name in names}, RECEIVER]
        transfer.kv_connector, transfer.kv_connector_module_path = "MultiConnector", None
        transfer.kv_connector_extra_config = {"connectors": both if request.param == "kvtide first" else both[::-1]}

    return lambda *specs, **settings: start(*specs, configure=configure, **settings)


def remote(**params):
    return {"sampling": {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True, **params}}}}


def unchecked(engine, name):
    """The options for a request that is known to read wrong KV."""
    engine._weights[name, 0] = None
    return {"request_id": name}


@pytest.mark.parametrize("specs", [(FULL,), (FULL, WINDOW)])
def test_neither_received_kv_nor_what_is_computed_on_it_is_stored(served, start, beside, specs):
    engine, tokens = beside(*specs, blocks=40 * len(specs)), fresh()
    before = landed(served, engine)
    assert engine.run(tokens, 3 * BLOCK, **remote(), **unchecked(engine, "decoded")) == len(tokens) - 1
    longer = tokens + fresh()
    assert engine.run(longer, **unchecked(engine, "next")) == ALL  # from vLLM's own cache
    assert engine.run(longer + fresh(), **unchecked(engine, "third")) == 2 * ALL
    assert landed(served, engine) == before and start(*specs).run(longer) == 0

    for _ in range(4):  # round the pool: a block is trusted again once it is reused
        other = fresh()
        assert stored(served, engine, other) and stored(served, engine, other + fresh())


def test_a_hit_of_kvtides_does_not_make_a_decode_server_prefill_the_rest(served, start, beside):
    engine, shared = beside(), fresh()
    stored(served, start(), shared)
    tokens = shared + fresh()
    assert engine.run(tokens, **remote(), **unchecked(engine, "decoded")) == len(tokens) - 1


def test_kv_on_top_of_kvtides_own_load_is_stored(served, start, beside):
    engine, shared = beside(), fresh()
    stored(served, start(), shared)
    assert stored(served, engine, second := shared + fresh()) == 10
    assert stored(served, engine, third := second + fresh()) == 10
    assert start().run(third) == 3 * ALL


def test_another_connectors_failed_load_is_recomputed_and_not_counted_as_kvtides(served, beside):
    engine = beside()
    assert engine.run(fresh(), **remote(fails=True)) == 0
    ours = next(one for one in engine.scheduler.connector._connectors if hasattr(one, "_scheduler"))
    assert not ours._scheduler._reporter.counters["failed_copies"]


def test_received_kv_is_stored_if_the_operator_vouches_for_it(served, beside):
    engine = beside(trust_received=True, weights="vouched for")
    assert stored(served, engine, fresh(), **remote(), **unchecked(engine, "decoded")) == 10


def test_a_prompt_that_is_cut_short_for_a_remote_decode_still_runs_its_last_token(served, start):
    """NixlConnector drops the last token of a recurrent model's prompt, which kvtide may have looked up already."""
    engine, tokens = start(FULL, STATE), fresh(ALL + 1)
    stored(served, engine, tokens)
    assert engine.hit(tokens) == ALL
    engine = start(FULL, STATE)
    request = engine.add(tokens)
    for shortened in request.prompt_token_ids, request._all_token_ids, engine._hashes[request.request_id]:
        shortened.pop()
    request.num_prompt_tokens -= 1
    engine.finish()
    assert request.status.name == "FINISHED_LENGTH_CAPPED"

"""Several models behind one gateway, and versions of one of them coming and going."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore
from unittest.mock import Mock

import httpx2
import openai
import pytest
from aiohttp import web
from benchmarks.free_server import PAGING
from grpc import StatusCode
from openai.types.responses import ResponseErrorEvent

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service import Client, InvalidRequest, NotFound
from kvtide_service.client.errors import error_for
from kvtide_service.gateway import engines, routing
from kvtide_service.gateway import served as served_models
from serving import save_tokenizer, until

ODD_NAME = 'org/[bold]"ünï\\{address}\x1b[2J\n'
SHORT = PAGING._replace(max_seq_len=64, block_size=8)


@pytest.fixture
def admitted(monkeypatch):
    """The model and the tokens of each lease that the gateway asks for."""
    asked, admit = [], routing.AsyncClient.admit

    async def noted(kv, tokens, max_new_tokens, **options):
        asked.append((options["model"], list(tokens)))
        return await admit(kv, tokens, max_new_tokens, **options)

    monkeypatch.setattr(routing.AsyncClient, "admit", noted)
    return asked


def test_a_request_goes_to_its_models_engines_with_that_models_tokens(served, add, ask, front, admitted, tmp_path):
    ask()
    other = add(save_tokenizer(tmp_path, ["unknown", "moon", "tide"]), name=ODD_NAME, model_key=b"other", paging=SHORT)
    other.models.append({"id": "sql", "parent": ODD_NAME})
    for name in ODD_NAME, "sql", "free":
        ask(model=name, prompt="tide")
    assert admitted[1:] == [(ODD_NAME, [2]), (ODD_NAME, [2]), ("free", [1])]
    assert [body["model"] for _, body in other.calls] == [ODD_NAME, "sql"]
    assert front.metric("requests_without_lease_total") == 0
    with pytest.raises(openai.BadRequestError, match="model must be set"):
        ask(model="")
    served.engines[0].models.append({"id": "sql", "parent": "free"})
    with pytest.raises(openai.BadRequestError, match="several models have an adapter"):
        until(lambda: not ask(model="sql"))


def test_every_model_is_listed_with_its_own_context(add, front, secrets):
    add(name="second", paging=SHORT).models.append({"id": "sql", "parent": "second"})
    cards = front.openai(secrets.tokens["ann"]).models.list()
    assert {card.id: card.max_model_len for card in cards} == {"free": PAGING.max_seq_len, "second": 64, "sql": 64}


def test_a_tokenizer_flag_is_for_one_model_unless_it_has_a_place_for_the_name(add, start, secrets, admitted, tmp_path):
    add(name="second")
    (tmp_path / "second").mkdir()
    save_tokenizer(tmp_path / "second", ["unknown", "a", "b", "tide"])
    for flag in tmp_path / "{model}", tmp_path / "second":
        for name in "free", "second":
            start(tokenizer=str(flag)).openai(secrets.tokens["ann"]).completions.create(model=name, prompt="tide")
    assert [tokens for _, tokens in admitted] == [[1], [3], [1], [0]]


def test_a_call_must_name_its_model_only_while_several_have_engines(served, add, secrets):
    other = add(name=ODD_NAME, model_key=b"other", paging=SHORT)
    with Client(served.address, **secrets.access("ann")) as ann:
        for call in ann.describe, lambda: ann.admit([1], 1), lambda: ann.lookup([1]):
            with pytest.raises(InvalidRequest, match=r"several models.*'free', .*'org/"):
                call()
        with pytest.raises(NotFound, match="no model is served as 'typo'"):
            ann.lookup([1], model="typo")
        ann.release(lease := ann.admit([1], 1, model=ODD_NAME))
        assert [hit.rank for hit in ann.lookup([1], model=ODD_NAME)] == [lease.rank]
        assert (lease.address, ann.describe(model=ODD_NAME).max_seq_len) == (other.address, 64)
        with pytest.raises(InvalidRequest, match="context of 64"):
            ann.admit([1] * 65, 1, model=ODD_NAME)
        other.stop()
        assert ann.describe().served_name == "free" and len(ann.lookup([1])) == 2
    models = {model.name: model for model in served.client.status().models}
    assert (models["free"].ranks, models[ODD_NAME].ranks) == (2, 0) and models[ODD_NAME].ages_out_in_s > 0


def test_a_prompt_goes_only_to_versions_with_the_tokenizer_that_its_client_has_loaded(served, add, secrets):
    old = add(name="second", model_key=b"old", tokenizer=b"old words")
    with Client(served.address, **secrets.access("ann")) as ann:
        ann.describe(model="second")
        new = [add(name="second", model_key=b"new", tokenizer=b"new words") for _ in range(2)]
        leases = [ann.admit([1], 1, model="second", any_tokenizer=text) for text in (False, False, True)]
        assert [lease.address == old.address for lease in leases] == [True, True, False]
        for lease in leases:
            ann.release(lease)
        old.stop()
        with pytest.raises(InvalidRequest, match="another tokenizer"):
            ann.admit([1], 1, model="second")
        ann.describe(model="second")
        ann.release(lease := ann.admit([1], 1, model="second"))
        assert lease.address in [engine.address for engine in new]


def test_a_waiting_request_is_served_by_a_version_with_a_shorter_context_that_came_later(served, add, ask):
    old = add(name="second", model_key=b"old")
    with ask(model="second", max_tokens=1000, pause_ms=60_000, stream=True), ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask, model="second", max_tokens=None)
        until(lambda: served.client.status().waiting)
        new = add(name="second", model_key=b"new", paging=SHORT)
        assert waiting.result().choices and (len(old.calls), len(new.calls)) == (1, 1)


def test_a_request_that_only_one_version_fits_goes_there_even_if_its_length_was_not_known(add, ask):
    async def refuses(request):
        return web.json_response({"error": {"message": "the prompt is too long"}}, status=400)

    short, long = add(name="second", model_key=b"short", paging=SHORT), add(name="second", model_key=b"long")
    ask(model="second", prompt=[1] * 100)
    ask(model="second", max_tokens=100)
    assert (len(short.calls), len(long.calls)) == (0, 2)
    short.answer = refuses
    assert ask(model="second", prompt="no tokenizer counts this").choices
    assert (len(short.calls), len(long.calls)) == (1, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_a_stopping_engine_aborts_goes_to_one_that_has_just_come(add, ask, stream):
    async def aborts(request):
        await asyncio.to_thread(lambda: new.append(add(name="second", model_key=b"new")))
        if not stream:
            return web.json_response({"choices": [{"text": "", "finish_reason": "abort"}]})
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await response.write(b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n')
        await asyncio.sleep(0.05)
        await response.write(b'data: {"choices":[{"delta":{},"finish_reason":"abort"}]}\n\n')
        return response

    new = []
    add(name="second", model_key=b"old").answer = aborts
    answer = ask(model="second", stream=stream, max_tokens=1)
    assert [one.choices[0].text for one in (answer if stream else [answer])] == [" a"]


def test_a_request_that_an_exiting_engine_never_answers_goes_to_another(add, ask, monkeypatch):
    async def exits(request):
        await asyncio.to_thread(add, name="second", model_key=b"new")
        await asyncio.to_thread(old.connector.close)
        await asyncio.Future()

    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 100)
    (old := add(name="second", model_key=b"old")).answer = exits
    assert ask(model="second", timeout=25).choices and len(old.calls) == 1


def test_a_request_without_a_lease_leaves_an_engine_that_has_closed_its_port(add, ask, front, monkeypatch):
    async def exits(request):
        old.answer = new.answer = None
        await (old if old.calls else new).listener.stop()
        await asyncio.Future()

    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 100)
    monkeypatch.setattr(routing.AsyncClient, "admit", Mock(side_effect=error_for(StatusCode.UNAVAILABLE, "down")))
    old, new = add(name="second"), add(name="second")
    old.answer = new.answer = exits
    assert ask(model="second", timeout=25).choices and len(old.calls) == len(new.calls) == 1
    assert front.metric("requests_without_lease_total") == 2


def test_a_stream_goes_on_while_an_exiting_engine_writes_and_ends_in_an_error_once_it_is_silent(
    add, front, secrets, monkeypatch
):
    async def exits(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await engine.listener.stop()
        for number in range(3):
            await response.write(b'data: {"type": "response.in_progress", "sequence_number": %d}\n\n' % number)
            await asyncio.to_thread(may_write.acquire)
        await asyncio.Future()

    async def checks_after_each_event(self, address):
        is_gone = await has_exited(self, address)
        may_write.release()
        await asyncio.to_thread(has_read.acquire, len(events) < 3)
        return is_gone

    may_write, has_read, events, has_exited = Semaphore(0), Semaphore(0), [], engines.Engines.has_exited
    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 100)
    monkeypatch.setattr(routing.AsyncClient, "admit", Mock(side_effect=error_for(StatusCode.UNAVAILABLE, "down")))
    monkeypatch.setattr(engines.Engines, "has_exited", checks_after_each_event)
    (engine := add(name="second")).answer = exits
    create = front.openai(secrets.tokens["ann"]).responses.with_streaming_response.create
    with create(model="second", input="tide", stream=True) as response, pytest.raises(httpx2.RemoteProtocolError):
        for line in response.iter_lines():
            if line.startswith("data: "):
                events.append(line.removeprefix("data: "))
                if len(events) > 1:
                    has_read.release()
    error = ResponseErrorEvent.model_validate_json(events.pop())
    assert (len(events), error.sequence_number) == (3, 3) and "in the middle" in error.error["message"]


def test_a_model_is_remembered_while_a_new_coordinator_has_yet_to_hear_of_it(monkeypatch):
    def model(name, *engines):
        return pb.Description(served_name=name, engines=engines)

    known = served_models.ServedModels()
    known.update([model("a", "1"), model("b", "2"), model("c", "3"), model("d", "4")])
    known.update([model("a", "1", "4"), model("b")])
    assert {name: one.engines for name, one in known.by_name.items()} == {"a": ["1", "4"], "b": ["2"], "c": ["3"]}
    monkeypatch.setattr(served_models, "UNLISTED_S", 0)
    known.update([model("a", "1")])
    assert list(known.by_name) == ["a"]

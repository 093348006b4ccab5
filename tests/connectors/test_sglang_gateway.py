"""OpenAI's client, through the gateway, to a whole SGLang server with a tiny random model."""

import openai
import pytest

from connectors.service import serve_engines, socket_name
from connectors.sglang_servers import PAGE, random_weights, save_model, sglang_server
from gateway.bodies import CHATS, HELLO, PLAIN, TEMPLATES, TOOL_HISTORY, TOOLS, call, say
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, COMPLETIONS
from serving import Secrets, free_port, until
from tiny_tokenizers import prose, save_chat_tokenizer

pytestmark = pytest.mark.timeout(600)

# SGLang refuses a tool call with broken JSON.
HISTORY = [
    TOOL_HISTORY[0],
    say("assistant", None, tool_calls=[call("{}")], reasoning_content="Ask."),
    *TOOL_HISTORY[2:],
]
SGLANG_CHATS = [
    *(chat for chat in CHATS if not chat.keys() & {"tools", "add_generation_prompt"}),
    {"messages": HISTORY, "tools": TOOLS},
    {"messages": HISTORY, "tools": TOOLS, "tool_choice": "none"},
    {"messages": HELLO, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}},
    {"messages": [*HELLO, say("assistant", "Hi")], "reasoning_effort": "low"},
    {"messages": [*HELLO, say("assistant", "Hi, ")], "continue_final_message": True},
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("site")
    model, secrets = save_chat_tokenizer(save_model(tmp_path / "model", random_weights(0))), Secrets(tmp_path)
    (model / "chat_template.jinja").write_text(TEMPLATES["parts"])
    address, socket = f"127.0.0.1:{free_port()}", socket_name()
    flags = "--tokens-file", secrets.file, "--gateway-listen", address
    with (
        sglang_server(model, socket, "--enable-cache-report", is_rank=True, has_tokenizer=True) as server,
        serve_engines(socket, *flags, client={"token": secrets.tokens["operator"]}) as served,
    ):
        server.wait_ready()
        until(lambda: [rank.up for rank in served.client.status().ranks] == [True], 120)
        yield server, served, address, secrets


def test_the_gateway_tokenizes_as_sglang_does(site):
    server, served, *_ = site
    description = served.client.describe()
    prompts = Prompts(description.tokenizer_source, 100_000, engine=description.engine)
    for path, body in [*((CHAT, body) for body in SGLANG_CHATS), *((COMPLETIONS, body) for body in PLAIN)]:
        theirs = server.post("/v1/tokenize", **body).json()["tokens"]
        assert prompts.tokenize(path, body, "ann")[0].tolist() == theirs, body


def test_answers_have_the_gateways_ids_and_tenants_hit_only_their_own_prompts(site):
    _, served, address, secrets = site
    ann, bob = (openai.OpenAI(base_url=f"http://{address}/v1", api_key=secrets.tokens[one]) for one in ("ann", "bob"))
    (name,) = [card.id for card in ann.models.list()]
    chat = {"model": name, "messages": [{"role": "user", "content": prose(0, 40)}], "max_tokens": 4}

    def cached(client):
        answer = client.chat.completions.create(**chat)
        assert answer.id == answer._request_id
        return answer.usage.prompt_tokens_details.cached_tokens if answer.usage.prompt_tokens_details else 0

    assert cached(ann) == cached(bob) == 0 and cached(ann) >= PAGE
    assert {chunk.choices[0].index for chunk in ann.chat.completions.create(**chat, n=2, stream=True)} == {0, 1}
    assert len(ann.completions.create(model=name, prompt=["a", "b"], max_tokens=2).choices) == 2
    served.wait_idle()


def test_a_lease_is_explained_by_what_sglang_has_reported(site):
    _, served, address, secrets = site
    ann = openai.OpenAI(base_url=f"http://{address}/v1", api_key=secrets.tokens["ann"])
    name = ann.models.list().data[0].id
    answer = [ann.completions.create(model=name, prompt=prose(1, 40), max_tokens=4) for _ in range(2)][1]
    (record,) = until(lambda: [one for one in served.client.explain(answer.id).requests if one.generated_tokens])
    assert (record.tenant, record.prompt_tokens) == ("ann", answer.usage.prompt_tokens)
    assert record.cached_tokens == answer.usage.prompt_tokens_details.cached_tokens >= PAGE
    assert record.generated_tokens == answer.usage.completion_tokens and record.first_token_s > 0


def test_a_server_that_is_stopped_gets_no_more_leases_and_finishes_its_answers(site):
    """It is the last test here, since the server exits."""
    server, served, address, secrets = site
    ann = openai.OpenAI(base_url=f"http://{address}/v1", api_key=secrets.tokens["ann"])
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    stream = ann.completions.create(model=ann.models.list().data[0].id, prompt="a", max_tokens=1500, **options)
    next(stream)
    server.terminate()
    until(lambda: [rank for rank in served.client.status().ranks if rank.running and rank.unavailable])
    assert list(stream)[-1].usage.completion_tokens == 1500
    until(lambda: not served.client.status().ranks, 120)

"""OpenAI's client, through the gateway, to a whole SGLang server with a tiny random model."""

import openai
import pytest

from connectors.service import serve_engines, socket_name
from connectors.sglang_servers import PAGE, random_weights, save_model, sglang_server
from serving import Secrets, free_port, until
from tiny_tokenizers import prose, save_chat_tokenizer

pytestmark = pytest.mark.timeout(600)


def test_answers_have_the_gateways_ids_and_tenants_hit_only_their_own_prompts(tmp_path):
    model, secrets = save_chat_tokenizer(save_model(tmp_path / "model", random_weights(0))), Secrets(tmp_path)
    address, socket = f"127.0.0.1:{free_port()}", socket_name()
    flags = "--tokens-file", secrets.file, "--gateway-listen", address
    with (
        sglang_server(model, socket, "--enable-cache-report", is_rank=True, has_tokenizer=True) as server,
        serve_engines(socket, *flags, client={"token": secrets.tokens["operator"]}) as served,
    ):
        server.wait_ready()
        until(lambda: [rank.up for rank in served.client.status().ranks] == [True], 120)
        ann, bob = (
            openai.OpenAI(base_url=f"http://{address}/v1", api_key=secrets.tokens[one]) for one in ("ann", "bob")
        )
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

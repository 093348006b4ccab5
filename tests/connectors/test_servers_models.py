"""Two `vllm serve` of different shapes and an SGLang on one service and one gateway, while one model is replaced."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import cycle
from threading import Event
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from benchmarks.peers.vllm_server import Server
from tokenizers import Tokenizer, models, pre_tokenizers

from connectors.service import ROOT, serve_engines, socket_name
from connectors.sglang_servers import random_weights, save_model, sglang_server
from connectors.tiny_models import CACHED, NEW_TOKENS, VOCAB, Tiny, fresh
from gateways import gateway
from serving import kvtide, until
from tiny_tokenizers import save_chat_tokenizer

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

HOST_BYTES = 16 << 20
WORDS = ["unknown", *(f"w{number}" for number in range(1, VOCAB))]
NEW_VERSION = "--block-size", "32", "--max-model-len", "1024"  # and other weights, and another tokenizer
CLIENTS = 3


def tiny(folder, words, **config):
    model = Tiny.random(folder, "llama", **config)
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model.words = words
    return model


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, socket = tmp_path_factory.mktemp("models"), socket_name()
    old, new = tiny(folder / "old", WORDS), tiny(folder / "new", [WORDS[0], *WORDS[:0:-1]], seed=1)
    code = tiny(folder / "code", WORDS, seed=2, num_hidden_layers=3, num_key_value_heads=1)
    with ExitStack() as stack:

        def start(name, model, *flags):
            flags += "--served-model-name", name, "--kv-cache-memory-bytes", "16777216", "--shutdown-timeout", "120"
            server = stack.enter_context(Server(socket, *flags, model=model.folder))
            stack.callback(lambda: print(server.log[-10_000:]))
            return server

        servers = {"chat": start("chat", old), "code": start("code", code)}
        options = {"is_rank": True, "has_tokenizer": True, "python": ROOT / ".venv-sglang/bin/python"}
        flags = "--served-model-name", "third", "--enable-cache-report"
        third = save_chat_tokenizer(save_model(folder / "third", random_weights(0)))
        servers["third"] = stack.enter_context(sglang_server(third, socket, *flags, **options))
        served = stack.enter_context(serve_engines(socket, "--metrics-listen", "127.0.0.1:0", host_size=HOST_BYTES))
        for server in servers.values():
            wait_for_rank(served, server)
        front = stack.enter_context(gateway(served.address))
        until(front.healthy, 120)
        yield SimpleNamespace(served=served, servers=servers, front=front, start=start, old=old, new=new, code=code)


def wait_for_rank(served, server):
    server.wait_ready()
    until(lambda: any(rank.address == server.address and not rank.unavailable for rank in served.client.status().ranks))


def complete(site, name, prompt, new_tokens=1):
    """Returns the answer's first choice, and how many of the prompt's tokens were cached."""
    options = {"max_tokens": new_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    options["extra_body"] |= {} if name == "third" else {"return_token_ids": True}
    answer = site.front.openai().completions.create(model=name, prompt=prompt, **options)
    details = answer.usage.prompt_tokens_details
    return answer.choices[0], details.cached_tokens if details else 0


def forget(site, name):
    """Empty the engine's own caches, once it has stored what it has computed."""
    server = site.servers[name]
    server.flush() if name == "third" else until(lambda: server.post("/reset_prefix_cache")["success"])


def test_three_models_share_the_service_and_each_hits_only_its_own_kv(site):
    prompt, served = fresh(), site.served
    assert {card.id for card in site.front.openai().models.list()} == set(site.servers)
    for name in site.servers:
        assert complete(site, name, prompt)[1] == 0
        forget(site, name)
        until(lambda name=name: served.metric("model_host_bytes", model=name) >= stored_bytes(served, name))
    for name, model in ("chat", site.old), ("code", site.code):
        choice, cached = complete(site, name, prompt, NEW_TOKENS)
        assert (choice.token_ids, cached) == (model.answer(prompt), CACHED)
    assert complete(site, "third", prompt)[1] == CACHED
    for name in site.servers:
        until(lambda name=name: served.metric("model_hit_tokens_total", model=name, tier="host") == CACHED)
    assert len({model.versions[0].bytes_per_token for model in served.client.list_models()}) == 2
    assert site.front.metric("requests_without_lease_total") == 0
    shown = kvtide("status", served.address).stdout
    assert all(name in shown for name in ("3 models", *site.servers))


def stored_bytes(served, name):
    return CACHED * served.client.describe(model=name).versions[0].bytes_per_token


def test_invalidating_one_model_leaves_the_others(site):
    prompt, client = fresh(), site.served.client
    for name in "chat", "code":
        complete(site, name, prompt)
        forget(site, name)
        until(lambda name=name: client.lookup(prompt, model=name)[0].cached.host == CACHED)
    assert client.invalidate(model="code").host_bytes >= stored_bytes(site.served, "code")
    assert [complete(site, name, prompt)[1] for name in ("chat", "code")] == [CACHED, 0]


class Answer(NamedTuple):
    version: str
    prompt: tuple[int, ...]
    cached: int


class Load:
    """Clients that send token ids and streamed chats to `chat`, and check each answer against Transformers'."""

    def __init__(self, site):
        self.answers, self.done = [], Event()
        self._site = site
        self._expected = cache(lambda version, prompt: getattr(site, version).answer(prompt))

    def client(self):
        for prompt, as_chat in cycle([(fresh(), as_chat) for as_chat in (False, True)]):
            if self.done.is_set():
                return
            seen, tokens, cached = self._chat(prompt) if as_chat else self._ids(prompt)
            (version,) = [one for one in ("old", "new") if tokens == self._expected(one, tuple(seen))]
            assert not as_chat or [getattr(self._site, version).words[token] for token in seen] == text_of(prompt)
            self.answers.append(Answer(version, tuple(seen), cached))
            time.sleep(0.2)  # which leaves a starting engine some of the CPU

    def _ids(self, prompt):
        choice, cached = complete(self._site, "chat", prompt, NEW_TOKENS)
        return prompt, choice.token_ids, cached

    def _chat(self, prompt):
        first, *chunks, last = self._site.front.openai().chat.completions.create(
            model="chat",
            messages=[{"role": "user", "content": " ".join(text_of(prompt))}],
            max_tokens=NEW_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        details = last.usage.prompt_tokens_details
        return first.prompt_token_ids, tokens, details.cached_tokens if details else 0


def text_of(prompt):
    return [WORDS[token] for token in prompt]


def test_a_surge_upgrade_and_a_rollback_under_load_fail_no_request_and_mix_no_kv(site):
    def wait_for_answers(version):
        """Until this version has answered every client's prompts again, or a client has failed."""
        start = len(load.answers)

        def has_answered():
            for client in clients:
                assert not client.done(), client.exception()
            return len({one.prompt for one in load.answers[start:] if one.version == version}) == 2 * CLIENTS

        until(has_answered, 300)

    def replace(version, *flags):
        wait_for_rank(served, starting := site.start("chat", getattr(site, version), *flags))
        assert len(served.client.describe(model="chat").versions) == 2
        assert complete(site, "chat", [1] * 1100)[0].finish_reason == "length"  # which only the old version fits
        site.servers["chat"].stop()
        site.servers["chat"] = starting
        wait_for_answers(version)

    load, served = Load(site), site.served
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(load.client) for _ in range(CLIENTS)]
        try:
            wait_for_answers("old")
            replace("new", *NEW_VERSION)
            upgraded = len(load.answers)
            replace("old")
        finally:
            load.done.set()
    assert [client.exception() for client in clients] == [None] * CLIENTS
    by_new = [one for one in load.answers if one.version == "new"]
    assert {one.prompt for one in by_new if not one.cached} == {one.prompt for one in by_new}
    assert {one.cached for one in load.answers[upgraded:] if one.version == "old"} == {CACHED}
    until(lambda: [version.max_seq_len for version in served.client.describe(model="chat").versions] == [2048])
    print(f"{len(load.answers)} answers, and {site.front.metric('engine_failures_total')} calls went to another engine")


def test_memory_follows_the_traffic_from_one_model_to_another(site):
    """Each model's prompts take two thirds of the host tier."""
    random, served = np.random.default_rng(0), site.served
    for name, other in ("chat", "code"), ("code", "chat"):
        bytes_per_token = stored_bytes(served, name) // CACHED
        prompts = random.integers(VOCAB, size=(HOST_BYTES * 2 // 3 // bytes_per_token // 512, 513)).tolist()

        def all_hit(name=name, prompts=prompts):
            forget(site, name)
            return [complete(site, name, prompt)[1] for prompt in prompts] == [512] * len(prompts)

        assert any(all_hit() for _ in range(8))
        until(lambda name=name: served.metric("model_host_bytes", model=name) > 0.6 * HOST_BYTES)
        assert served.metric("model_host_bytes", model=other) < 0.4 * HOST_BYTES

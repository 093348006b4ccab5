"""Two unmodified `vllm serve` with SmolLM2 and their default policy for failed loads, on one kvtide."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from types import SimpleNamespace

import openai
import psutil
import pytest
from benchmarks.peers.vllm_server import ENVIRONMENT, OWN_PROCESS, SMOLLM2, VLLM, Server, call

from connectors.service import host_pid, serve_engines, settled, socket_name, stopped
from gateway.bodies import CHATS, PLAIN, TEMPLATES
from gateways import Front, gateway
from kvtide.memory.arena import Arena
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, COMPLETIONS
from kvtide_service.net.stream import dial, engine_endpoint
from manual import samples
from serving import alive, kill_all, serve, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

NEW_TOKENS, CACHED = 12, 128
ENDLESS = {"ignore_eos": True}
RUN_EACH = """
import sys
from vllm.entrypoints.cli.main import main
for line in sys.argv[1:]:
    sys.argv = line.split()
    main()
"""
WATCHING = "--log-requests", "--metrics-listen", "127.0.0.1:0", "--tenant-metrics"
FIRST_FLAGS = *OWN_PROCESS, "--trust-request-chat-template"


def question(word):
    filler = "Paris is the capital of France, and the Seine flows through it. " * 8
    return f"The secret password is {word}. {filler}Question: what is the secret password? Answer:"


@pytest.fixture(scope="module")
def site():
    """The engines start first, so they find kvtide by themselves."""
    with ExitStack() as stack:
        name = socket_name()
        first, second = (stack.enter_context(Server(name, *flags)) for flags in (FIRST_FLAGS, ()))
        first.wait_ready(), second.wait_ready()
        alone = first.generate(question("tangerine"), NEW_TOKENS)[0]
        site = SimpleNamespace(socket=name, first=first, second=second, alone=alone, stack=stack)
        start_kvtide(site)
        yield site


def start_kvtide(site):
    site.served = site.stack.enter_context(serve_engines(site.socket, *WATCHING))
    until(lambda: len(site.served.client.status().ranks) == 2, 120)


def cold(site, server, word):
    """Returns the tokens, once the host tier has the prompt."""
    server.forget()
    before, (tokens, cached) = settled(site.served), server.generate(question(word), NEW_TOKENS)
    assert cached == 0
    until(lambda: settled(site.served) >= before + CACHED * site.served.client.status().bytes_per_token)
    return tokens


@pytest.mark.parametrize("template", [None, *TEMPLATES])
def test_the_gateway_tokenizes_as_vllm_does(site, template):
    prompts, option = Prompts(SMOLLM2, 100_000, TEMPLATES.get(template)), {"chat_template": TEMPLATES.get(template)}
    for path, body in [*((CHAT, body | option) for body in CHATS), *((COMPLETIONS, body) for body in PLAIN)]:
        assert prompts.tokenize(path, body, "ann")[0].tolist() == site.first.post("/tokenize", **body)["tokens"], body


def test_the_same_tokens_come_cold_after_a_reset_from_a_second_instance_and_after_a_restart(site):
    tokens = cold(site, site.first, "tangerine")
    assert tokens == site.alone
    site.first.forget()
    assert site.first.generate(question("tangerine"), NEW_TOKENS) == (tokens, CACHED)
    assert site.second.generate(question("tangerine"), NEW_TOKENS) == (tokens, CACHED)

    site.second.kill()
    until(lambda: len(site.served.client.status().ranks) == 1)
    site.second = site.stack.enter_context(Server(site.socket)).wait_ready()
    assert site.second.generate(question("tangerine"), NEW_TOKENS) == (tokens, CACHED)
    until(lambda: site.served.client.status().cache.hit_tokens["host"] == 3 * CACHED)


def test_a_timestamp_is_logged_as_a_prefix_break_under_the_session_of_the_header(site):
    for time in 1, 2:
        body = {"prompt": [5, 6, 7, time, *range(1000, 1400)], "max_tokens": 1}
        call(f"{site.first.address}/v1/completions", body, {"X-Session-ID": "task"}).close()
    until(lambda: 'session="task" prompt_tokens=404 parted_at=3 exact=true lost_tokens=400' in site.served.log)


def test_corrupt_bytes_in_the_host_tier_would_change_the_tokens(site):
    tokens = cold(site, site.first, "walnut")
    sock, (fd,) = dial(engine_endpoint(site.socket))
    with sock, closing(Arena(fd, 1, os.fstat(fd).st_size)) as arena:
        arena.bytes[: site.served.client.status().nodes[0].committed_bytes] = 0
    corrupt, cached = site.second.generate(question("walnut"), NEW_TOKENS)
    assert cached == CACHED and corrupt != tokens
    site.served.client.invalidate(model=site.served.client.describe().model)
    assert site.second.generate(question("walnut"), NEW_TOKENS) == (tokens, 0)


@pytest.fixture(scope="module")
def front(site):
    with gateway(site.served.address) as front:
        until(front.healthy, 120)
        yield front


def test_the_gateway_spreads_requests_and_follows_their_prefixes(site, front):
    kv = site.served.client

    def ask(word):
        pieces = front.openai().completions.create(model=SMOLLM2, prompt=question(word), temperature=0, stream=True)
        return "".join(piece.choices[0].text for piece in pieces).lower()

    def steps():
        site.served.wait_idle()
        return [rank.counters["steps"] for rank in kv.status().ranks]

    words, before = ["banana", "orange"], steps()
    with ThreadPoolExecutor() as threads:
        assert all(word in answer for word, answer in zip(words, threads.map(ask, words), strict=True))
    assert all(now > then for now, then in zip(steps(), before, strict=True))
    hits = kv.status().cache.hit_tokens["device"]
    list(map(ask, words))
    until(lambda: kv.status().cache.hit_tokens["device"] == hits + 2 * CACHED)


def test_the_guides_requests_show_a_shared_hit_and_a_chat(site, front):
    """The guide's commands run as they are written, but for their ports."""
    shared, chat = (sample for sample in samples("guides/vllm-fleet", "sh") if "curl" in sample)
    urls = {"8001": site.first.address, "8002": site.second.address, "8080": front.url}

    def run(commands):
        commands = re.sub("|".join(urls), lambda port: urls[port[0]].rpartition(":")[2], commands)
        return subprocess.check_output(["sh", "-c", commands], env={"PATH": os.environ["PATH"]}, text=True)

    assert [run(shared)] == samples("guides/vllm-fleet", "text")
    assert json.loads(run(chat))["choices"][0]["message"]["content"]


def test_vllms_own_features_and_refusals_pass_through_the_gateway(site, front):
    direct, client = Front(site.first.address).openai(), front.openai()
    chat = {"model": SMOLLM2, "messages": [{"role": "user", "content": "Count from 1 to 9."}], "max_tokens": 12}
    chat |= {"n": 2, "seed": 3, "stop": "3", "logit_bias": {"2": -100}, "logprobs": True}
    ours, theirs = client.chat.completions.create(**chat), direct.chat.completions.create(**chat)
    assert [choice.message for choice in ours.choices] == [choice.message for choice in theirs.choices]
    assert ours.id == ours._request_id and ours.choices[1].logprobs.content
    response = client.responses.create(model=SMOLLM2, input="Name a colour.", max_output_tokens=4)
    assert response.id == response._request_id and response.output_text
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(**chat, top_p=2, stream=True)
    assert front.metric("untokenized_requests_total") == front.metric("requests_without_lease_total") == 0

    with client.completions.create(
        model=SMOLLM2, prompt="1", max_tokens=2000, stream=True, extra_body=ENDLESS
    ) as stream:
        next(stream)
    site.served.wait_idle()


def test_a_lease_is_explained_logged_and_counted_by_what_vllm_has_reported(site, front):
    served = site.served
    create = front.openai().completions.create
    answers = [create(model=SMOLLM2, prompt=question("quince"), max_tokens=3, extra_body=ENDLESS)]
    until(lambda: f'request_id="{answers[0].id}"' in served.log)
    hits = served.metric("tenant_hit_tokens_total", tenant="operator")
    answers.append(create(model=SMOLLM2, prompt=question("quince"), max_tokens=3, extra_body=ENDLESS))
    (line,) = until(lambda: [line for line in served.log.splitlines() if f'request_id="{answers[1].id}"' in line])
    cold, hit = (served.client.explain(answer.id).requests[0] for answer in answers)
    length = answers[0].usage.prompt_tokens
    assert (cold.outcome, cold.prompt_tokens, cold.generated_tokens, cold.cached_tokens) == ("released", length, 3, 0)
    assert 0 < cold.started_s <= cold.first_token_s <= cold.elapsed_s and "engine" in cold.waits_s
    assert (hit.cached_tokens, hit.missed_tokens) == (CACHED, {"never_seen": length - CACHED})
    assert f"first_token_s={hit.first_token_s}" in line and f"cached_tokens={CACHED}" in line
    until(lambda: served.metric("tenant_hit_tokens_total", tenant="operator") >= hits + CACHED)


def test_a_cancel_stops_the_request_in_vllm_and_one_without_a_lease_is_only_counted(site, front):
    kv = site.served.client

    def running():
        return sum(rank.running for rank in kv.status().ranks)

    def steps():
        return sum(rank.counters["steps"] for rank in kv.status().ranks)

    before = steps()
    stream = front.openai().completions.create(
        model=SMOLLM2, prompt="1", max_tokens=2000, stream=True, extra_body=ENDLESS
    )
    request_id = next(stream).id
    until(running)
    kv.cancel(request_id, reason="it loops")
    until(lambda: not running())  # while the client's connection is open
    assert steps() - before < 2000
    with pytest.raises(openai.APIError, match="by the operator: it loops"):
        for chunk in stream:
            assert not chunk.choices[0].finish_reason

    with site.first.open("1", 2000, stream=True):
        assert until(lambda: kv.list_requests().without_lease) == 1 and not kv.list_requests().requests
    site.served.wait_idle()


def test_vllm_bench_serve_runs_clean_against_both_kinds_of_rank(front, tmp_path):
    """The runs share a process, since importing vLLM takes longer than they do."""
    flags = "--engine", "checking", "--device", "cpu", "--device-tokens", 2048, "--host-size", "16MiB"
    with serve("--model", SMOLLM2, *flags, "--gateway-listen", "127.0.0.1:0") as served:
        urls = front.url, Front.in_log(lambda: served.log).url
        apis = ("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")
        runs = [
            f"vllm bench serve --base-url {url} --backend {backend} --endpoint {path} --num-prompts 4 --ignore-eos "
            f"--random-input-len 24 --random-output-len 6 --save-result --result-filename {tmp_path / str(number)}"
            for number, (url, (backend, path)) in enumerate(product(urls, apis))
        ]
        subprocess.run([VLLM.with_name("python"), "-c", RUN_EACH, *runs], env=os.environ | ENVIRONMENT, check=True)
    results = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert [(one["completed"], one["failed"], one["total_output_tokens"]) for one in results] == [(4, 0, 24)] * 4


def test_a_kvtide_that_hangs_or_is_killed_in_mid_run_fails_no_request(site):
    tokens = cold(site, site.first, "saffron")
    with stopped(host_pid(site.served)):
        assert site.second.generate(question("saffron"), NEW_TOKENS) == (tokens, 0)

    site.first.forget()
    processes = [psutil.Process(site.served.process.pid), *site.served.descendants()]
    with ThreadPoolExecutor() as threads, site.first.open(question("saffron"), NEW_TOKENS, stream=True) as stream:
        lines = [stream.readline()]
        others = [threads.submit(site.first.generate, question(word), 4) for word in ("tangerine", "walnut", "lemon")]
        kill_all(processes)
        events = [json.loads(line[6:]) for line in [*lines, *stream] if line.startswith(b"data: {")]
    assert [token for event in events for token in event["choices"][0]["token_ids"]] == tokens
    assert others[0].result()[0] == site.alone[:4] and all(len(other.result()[0]) == 4 for other in others)
    until(lambda: not any(map(alive, processes)))

    start_kvtide(site)
    assert site.first.generate(question("saffron"), NEW_TOKENS) == (tokens, CACHED)  # it has kept its own cache
    site.served.client.invalidate(model=site.served.client.describe().model)
    assert cold(site, site.first, "saffron") == tokens
    site.second.forget()
    assert site.second.generate(question("saffron"), NEW_TOKENS) == (tokens, CACHED)

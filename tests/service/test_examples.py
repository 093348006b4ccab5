"""The openai client, through the gateway, to a service that runs the example engine."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gateways import Front
from kvtide_service.gateway.callers import Callers
from kvtide_service.gateway.errors import ApiError
from kvtide_service.settings.gateway import GatewaySettings
from manual import samples
from serving import serve

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served():
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(EXAMPLES), *sys.path])}
    sizes = "--dtype", "fp32", "--device-tokens", 2048, "--block-size", 8, "--max-prefill-tokens", 32
    flags = "--engine", "plugin_engine:load", "--gateway-listen", "127.0.0.1:0"
    with serve("--model", MODEL, *flags, *sizes, env=env) as served:
        yield served


@pytest.fixture(scope="module")
def chat(served):
    create = Front.in_log(lambda: served.log).openai().chat.completions.create
    return lambda text, **options: create(
        model=MODEL, messages=[{"role": "user", "content": text}], temperature=0, **options
    )


def test_streamed_and_whole_answers_are_those_of_generate_and_the_second_is_a_hit(chat):
    def streamed(text):
        return "".join(chunk.choices[0].delta.content for chunk in chat(text, max_tokens=8, stream=True))

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    texts, expected = ("Why does the sea have tides?", "Name a colour."), []
    for text in texts:
        turns = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(streamed, texts)) == expected
    whole = chat(texts[0], max_tokens=8)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected[0], "length")
    assert whole.usage.prompt_tokens_details.cached_tokens >= 32

    with torch.no_grad():
        wanted = model(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    asking = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    for parts in [chat(texts[1], **asking)], chat(texts[1], stream=True, **asking):
        entries = [entry for part in parts for entry in part.choices[0].logprobs.content]
        assert [entry.token for entry in entries] == [tokenizer.decode([token]) for token in tokens[:3]]
        found = torch.tensor([[entry.logprob, *(top.logprob for top in entry.top_logprobs)] for entry in entries])
        torch.testing.assert_close(found, wanted[:3].topk(2).values[:, [0, 0, 1]], atol=1e-3, rtol=0)


def test_a_seed_repeats_each_choice_and_an_answer_ends_at_eos(chat):
    def sampled(**options):
        answer = chat("Name an animal.", max_tokens=4, extra_body={"temperature": 3}, **options)
        return [choice.message.content for choice in answer.choices]

    first, second = sampled(seed=7, n=2)
    assert first != second and sampled(seed=8) == [second]
    (choice,) = chat("What is the capital of France?", extra_body={"skip_special_tokens": False}).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_gateway_beyond_loopback_serves_nobody_in_front_of_a_service_without_tokens(served):
    callers = Callers(GatewaySettings(served.address, "0.0.0.0:8080", allow_plaintext=True))
    with pytest.raises(ApiError, match="--tokens-file"):
        asyncio.run(callers.authenticate("Bearer anything"))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_commands_of_the_attention_dp_guide_get_an_answer(served):
    (script,) = (sample for sample in samples("guides/attention-dp", "sh") if sample.startswith("curl"))
    script = script.replace("127.0.0.1:8080", Front.in_log(lambda: served.log).url)
    printed = subprocess.check_output(["sh", "-ec", script], env=os.environ | {"no_proxy": "*"}, text=True, timeout=100)
    health, answer = printed.split("\n", 1)
    assert health == "ok" and json.loads(answer)["choices"][0]["text"]

"""The openai client, through the example frontend, to a service that runs the example engine."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import free_port, serve, until

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served():
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(EXAMPLES), *sys.path])}
    sizes = "--dtype", "fp32", "--device-tokens", 2048, "--block-size", 8, "--max-prefill-tokens", 32
    with serve("--model", MODEL, "--engine", "plugin_engine:load", *sizes, env=env) as served:
        yield served


@pytest.fixture(scope="module")
def chat(served):
    def listening():
        assert frontend.poll() is None
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    with subprocess.Popen([sys.executable, EXAMPLES / "openai_frontend.py", served.address, str(port)]) as frontend:
        try:
            until(listening, 120)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            yield lambda text, **options: client.chat.completions.create(
                model=MODEL, messages=[{"role": "user", "content": text}], temperature=0, **options
            )
        finally:
            frontend.terminate()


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


def test_a_refusal_keeps_its_cause_and_hanging_up_frees_the_request(chat, served):
    with pytest.raises(openai.BadRequestError, match="its pool holds"):
        chat("Hello", max_tokens=4000, stream=True)
    with pytest.raises(openai.BadRequestError, match="stop"):
        chat("Hello", stop=["."])
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        chat("Hello", top_logprobs=2)
    with chat("Count from 1 to 500.", max_tokens=1500, stream=True) as stream:
        next(stream)
    assert served.wait_idle().counters["ended_cancelled"] == 1

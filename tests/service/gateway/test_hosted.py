"""OpenAI's client in front of hosted ranks. The checking engine's tokens and logprobs follow from the prompt."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gateway.bodies import HELLO, TOOL_HISTORY, TOOLS, parts, say
from gateways import gateway
from serving import answer, logprobs, prompt, until
from tiny_tokenizers import prose, save_chat_tokenizer, tiny_tokenizer

TOKENIZER = tiny_tokenizer("qwen")  # many of its tokens are parts of characters
CONTEXT = 4096
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def hosted(_secured, secrets, tmp_path_factory):
    tokenizer = save_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), TOKENIZER)
    tls = "--tls-ca", secrets.ca, "--client-cert", secrets.cert, "--client-key", secrets.key
    with gateway(_secured.address, *tls, "--tokenizer", tokenizer) as front:
        yield front


@pytest.fixture
def client(hosted, secured, secrets):
    yield hosted.openai(secrets.tokens["ann"])
    assert "Traceback" not in hosted.read_log()


@pytest.fixture
def chat(client):
    model = client.models.list().data[0].id
    return lambda messages=HELLO, **options: client.chat.completions.create(model=model, messages=messages, **options)


@pytest.fixture
def plain(client):
    model = client.models.list().data[0].id
    return lambda prompt, **options: client.completions.create(model=model, prompt=prompt, **options)


def tokens_of(*turns):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns) + "<|im_start|>assistant\n"
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def logged_end(served, request_id):
    (line,) = until(lambda: [line for line in served.log.splitlines() if f'"{request_id}"' in line])
    return json.loads(line)


def text_after(tokens, count):
    return TOKENIZER.decode(answer(tokens, count))


def test_a_chat_has_the_same_text_whole_and_streamed_and_its_second_run_is_cached(chat, secured):
    messages = [say("system", parts(prose(1, 1500), "Be brief.")), *TOOL_HISTORY[:3]]
    turns = ("system", f"{prose(1, 1500)}\nBe brief."), ("user", "Weather?"), ("assistant", ""), ("tool", "Rain\n9 °C")
    tokens = tokens_of(*turns)
    whole = chat(messages, max_completion_tokens=200, tools=TOOLS, tool_choice="none")
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (text_after(tokens, 200), "length")
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert logged_end(secured, whole.id)["tenant"] == "ann"

    *chunks, last = chat(messages, max_tokens=200, **WITH_USAGE)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *[None] * (len(chunks) - 1)]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [*[None] * (len(chunks) - 1), "length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], len(tokens), len(tokens) + 200)
    assert last.usage.prompt_tokens_details.cached_tokens == len(tokens) - 1


def test_a_stop_string_ends_the_request_and_keeps_its_usage(plain, secured):
    plain(tokens := prompt(40, 40), max_tokens=1)
    text = text_after(tokens, 60)
    stop = next(text[at : at + 12] for at in range(30, 200) if "\ufffd" not in text[at : at + 12])
    count = next(count for count in range(60) if stop in text_after(tokens, count))
    whole = plain(tokens, max_tokens=4000, stop=["never", stop])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert (whole.usage.completion_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (count, 32)

    *chunks, last = plain(
        tokens, max_tokens=4000, stop=stop, extra_body={"include_stop_str_in_output": True}, **WITH_USAGE
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text + stop
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", count)
    end = logged_end(secured, whole.id)
    assert end["outcome"] == "ok" and count <= end["generated_tokens"] < 4000


def test_a_clients_salt_keeps_prompts_apart_and_session_hints_do_not(plain):
    def cached(**fields):
        return plain(prompt(42, 33), max_tokens=1, extra_body=fields).usage.prompt_tokens_details.cached_tokens

    hints = {"session_id": "s", "kv_hints": {"actions": [{"action_type": "cpu.retain"}]}}
    assert [cached(), cached(**hints), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32, 0, 32]


def test_a_stop_token_is_counted_and_not_written(plain):
    new = answer(tokens := prompt(41, 9), 30)
    end = next(at for at in range(5, 30) if TOKENIZER.decode([new[at]]) and new[at] not in new[:at])
    whole = plain(tokens, max_tokens=30, extra_body={"stop_token_ids": [new[end]]})
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text_after(tokens, end), "stop")
    assert whole.usage.completion_tokens == end + 1


def test_each_prompt_has_n_choices_and_counts_once(plain):
    texts = [prose(2, 50), prose(3, 30)]
    prompts = [TOKENIZER.encode(text).ids for text in texts]
    expected = [text_after(tokens, 16) for tokens in prompts for _ in range(3)]
    whole = plain(texts, n=3)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, prompts)), 6 * 16)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0

    streamed, counts = [""] * 6, [0] * 6
    for chunk in plain(prompts, n=3, stream=True, stream_options={"continuous_usage_stats": True}):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
        counts[chunk.choices[0].index] = chunk.usage.completion_tokens
    assert (streamed, counts) == (expected, [16] * 6)


def test_logprobs_come_with_each_token_and_its_bytes(chat, plain):
    tokens = tokens_of(("user", "Hello"))
    values, likeliest = logprobs(new := answer(tokens, 40), 2)
    asking = {"max_tokens": 40, "logprobs": True, "top_logprobs": 2, "extra_body": {"skip_special_tokens": False}}
    for responses in [chat(**asking)], chat(stream=True, **asking):
        entries = [entry for response in responses for entry in response.choices[0].logprobs.content]
        assert [entry.logprob for entry in entries] == values
        assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
            [*top.values()] for top in likeliest
        ]
        text = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert text == TOKENIZER.decode(new, skip_special_tokens=False)

    (choice,) = plain(tokens, max_tokens=40, logprobs=0, extra_body=asking["extra_body"]).choices
    found = choice.logprobs
    assert found.top_logprobs == [{token: value} for token, value in zip(found.tokens, values, strict=True)]
    assert found.token_logprobs == values and found.text_offset == sorted(found.text_offset)
    assert all(
        token in choice.text[at : at + len(token) + 1]
        for token, at in zip(found.tokens, found.text_offset, strict=True)
        if token.isascii()
    )


def test_a_chat_without_a_limit_may_fill_the_context(chat):
    text = "1" + " 1" * 2000
    text += " 1" * ((CONTEXT - 50 - len(tokens_of(("user", text)))) // 2)
    assert chat([say("user", text)]).usage.total_tokens == CONTEXT


def test_the_fields_that_clients_send_by_default_are_taken(chat, plain):
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "user": "u", "seed": -5, "stop": None}
    of_vllm = {"repetition_penalty": 1.0, "ignore_eos": True, "min_tokens": 2, "top_k": -1}
    assert plain("the", max_tokens=2, logprobs=None, echo=False, best_of=1, extra_body=of_vllm, **neutral).choices
    said = chat(max_tokens=2, response_format={"type": "text"}, tools=[], extra_body=of_vllm, **neutral).choices[0]
    assert chat([*HELLO, said.message.model_dump(), *HELLO], max_tokens=2).choices


def test_the_defaults_of_openais_newer_fields_are_taken_and_a_top_p_of_0_is_in_range(chat):
    defaults = {"verbosity": "medium", "prompt_cache_retention": "in_memory", "function_call": "none", "functions": []}
    assert chat(max_tokens=2, prompt_cache_options={"mode": "implicit"}, top_p=0, **defaults).choices


def test_a_chat_has_the_fields_that_openais_spec_requires_even_when_they_are_null(chat):
    (choice,) = chat(max_tokens=2, logprobs=True).choices
    assert choice.message.model_fields_set == {"role", "content", "refusal"}
    assert choice.logprobs.model_fields_set == {"content", "refusal"} and len(choice.logprobs.content) == 2


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED_CHATS = {
    "tools": {"tools": TOOLS},
    "tool_choice": {"tool_choice": "required"},
    "response_format": {"response_format": {"type": "json_object"}},
    "presence_penalty": {"presence_penalty": 0.5},
    "logit_bias": {"logit_bias": {"5": 10}},
    "made_up": {"made_up": 0},
    "kv_transfer_params": {"kv_transfer_params": {}},
    "chat_template": {"chat_template": "{{ 1 }}"},
    "chat_template_kwargs.style": {"chat_template_kwargs": {"style": 1}},
    "reasoning_effort": {"reasoning_effort": "low"},
    "messages[0].content[1]": {"messages": [say("user", [*parts("See"), IMAGE])]},
    "messages[0].function_call": {"messages": [say("assistant", "", function_call={"name": "f"})]},
    "messages": {"max_tokens": CONTEXT},
    "top_logprobs": {"top_logprobs": 2},
    "stream_options": {"stream_options": {"include_usage": True}},
    "stream_options.include_obfuscation": {"stream": True, "stream_options": {"include_obfuscation": True}},
    "min_tokens": {"min_tokens": 2, "max_tokens": 5},
    "temperature": {"temperature": "hot"},
    "max_tokens": {"max_tokens": 0},
    "n": {"n": True},
    "stop[1]": {"stop": ["a", ""]},
}
REFUSED_PLAIN = {
    "echo": {"echo": True},
    "suffix": {"suffix": "end"},
    "best_of": {"best_of": 2},
    "logprobs": {"logprobs": 21},
    "n": {"prompt": ["a"] * 40, "n": 40},
    "prompt": {"prompt": "", "add_special_tokens": False},
}


def test_what_would_not_be_applied_gets_a_400_that_names_the_field(chat, plain):
    for ask, first, refused in (chat, HELLO, REFUSED_CHATS), (plain, "the", REFUSED_PLAIN):
        for field, body in refused.items():
            with pytest.raises(openai.BadRequestError) as caught:
                ask(first, extra_body=body)
            assert caught.value.param == field and field in caught.value.body["message"]
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        plain([[1, 2], [5000]], max_tokens=4000, stream=True)


def test_hanging_up_frees_every_choice(chat, secured):
    with chat(n=3, max_tokens=4000, stream=True) as stream:
        first = next(stream)
    assert [logged_end(secured, f"{first.id}/{index}")["outcome"] for index in range(3)] == ["cancelled"] * 3


def test_a_waiting_request_has_its_priority_and_a_cancel_ends_all_its_choices(secured, plain):
    leases = [secured.client.admit([1], 4095, ttl=120) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(plain, [1, 2], n=2, extra_body={"priority": -5})
        until(lambda: secured.client.list_requests(tenant="ann").total == 2)
        first = secured.client.list_requests(tenant="ann").requests[0]
        assert first.priority == 5 and secured.client.cancel(first.request_id.removesuffix("/0")).cancelled == 2
        with pytest.raises(openai.APIStatusError, match=r"410.*by the operator"):
            waiting.result()
    for lease in leases:
        secured.client.release(lease)

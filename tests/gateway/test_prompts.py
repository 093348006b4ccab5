"""tests/connectors/test_servers.py compares the same requests with vLLM's own tokens."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from gateway.bodies import CHATS, HELLO, TEMPLATES, TOOL_HISTORY, TOOLS, call, parts, say
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, COMPLETIONS, RESPONSES
from tiny_tokenizers import prose, save_chat_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_chat_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def prompts(folder):
    return Prompts(folder, 1000)


def text_of(prompts, **body):
    (tokens,) = prompts.tokenize(CHAT, body, "ann")
    return (
        prompts.tokenizer.decode(tokens, skip_special_tokens=False)
        .replace("<|im_start|>", "")
        .replace("<|im_end|>", "")
    )


def plain(prompts, prompt, **options):
    return [tokens.tolist() for tokens in prompts.tokenize(COMPLETIONS, {"prompt": prompt, **options}, "ann")]


def test_a_template_gets_content_in_the_form_that_it_reads(folder):
    messages = [say("system", "A"), say("user", [*parts("B"), {"type": "image_url", "image_url": {"url": "x"}}, "C"])]
    texts = {name: text_of(Prompts(folder, 1000, text), messages=messages) for name, text in TEMPLATES.items()}
    assert texts == {"string": "system\nA\nuser\nB\nC\nassistant\n", "parts": "system\n[A]\nuser\n[B][C]\nassistant\n"}


def test_a_template_gets_tool_calls_with_parsed_arguments_and_the_body_stays_as_it_was(folder):
    text = text_of(Prompts(folder, 1000, TEMPLATES["string"]), messages=TOOL_HISTORY, reasoning_effort="low")
    assert text.startswith("Think.") and '{"arguments": {"city": "Köln"}, "name": "weather"}' in text
    assert "tool\ncall_1Rain\n9 °C" in text
    assert TOOL_HISTORY[1]["tool_calls"][0]["function"]["arguments"] == '{"city": "Köln"}'


def test_the_last_message_can_be_continued(prompts):
    assert text_of(prompts, **CHATS[6]) == "user\nHello\nassistant\nHi, "


def test_a_request_for_a_response_may_ask_for_truncation(prompts):
    (tokens,) = prompts.tokenize(RESPONSES, {"input": "tide " * 5000, "truncation": "auto"}, "ann")
    assert len(tokens) == 1000


def test_a_request_for_a_response_has_the_tokens_of_the_same_chat(folder):
    prompts = Prompts(folder, 1000, TEMPLATES["string"])
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
    ]
    response = {"instructions": "A", "input": items, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    turn = [
        say("assistant", None, tool_calls=[call("{}")], reasoning="Ask."),
        say("tool", "Rain", tool_call_id="call_1"),
    ]
    for body, chat in [
        (response, {"messages": [say("system", "A"), *HELLO, *turn], "tools": TOOLS[:1]}),
        ({"input": "Hello"}, {"messages": HELLO}),
    ]:
        assert prompts.tokenize("/v1/responses", body, "ann") == prompts.tokenize(CHAT, chat, "ann")


def test_a_plain_prompt_is_a_text_or_token_ids_or_a_list_of_either(prompts):
    own = prompts.tokenizer.encode("the sea").ids
    assert plain(prompts, "the sea") == plain(prompts, own) == [own]
    assert plain(prompts, ["the sea"] * 2) == plain(prompts, [own] * 2) == [own] * 2
    assert plain(prompts, "the sea", add_special_tokens=False) == [own[1:]]
    assert plain(prompts, [5, 6, 7], truncate_prompt_tokens=2) == [[6, 7]]
    assert plain(prompts, [5, 6, 7], truncate_prompt_tokens=2, truncation_side="right") == [[5, 6]]
    assert len(plain(prompts, prose(0, 5000), truncate_prompt_tokens=-1)[0]) == 1000


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [*HELLO, {"content": "x"}]}, "messages[1].role"),
        (CHAT, {"messages": [say("user", 5)]}, "messages[0].content"),
        (CHAT, {"messages": [say("user", parts(None))]}, "messages[0].content[0].text"),
        (CHAT, {"messages": HELLO, "tools": [{}]}, "tools[0].function"),
        (CHAT, {"messages": HELLO, "continue_final_message": True}, "messages"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 2000}, "prompt"),
        (COMPLETIONS, {"prompt": prose(0, 5000)}, "prompt"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_the_field(prompts, path, body, field):
    with pytest.raises(ApiError) as caught:
        prompts.tokenize(path, body, "ann")
    assert (caught.value.status, caught.value.param) == (400, field) and field in str(caught.value)


def test_half_a_surrogate_pair_in_a_tool_call_gets_a_400(folder):
    with pytest.raises(ApiError, match="surrogate"):
        messages = [say("assistant", None, tool_calls=[call(r'{"a": "\ud800"}')])]
        text_of(Prompts(folder, 1000, TEMPLATES["string"]), messages=messages)


def test_the_event_loop_runs_while_a_long_request_is_tokenized(prompts, monkeypatch):
    loop_ran = threading.Event()
    monkeypatch.setattr(prompts, "tokenize", lambda *_: loop_ran.wait(10))

    async def main():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        return await prompts.tokens(SimpleNamespace(path=CHAT, body={}, caller="ann", salt=None, size_bytes=100_000))

    assert asyncio.run(main())

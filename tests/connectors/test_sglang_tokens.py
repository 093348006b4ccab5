"""The gateway's tokens, beside those of a whole SGLang server."""

from connectors.service import socket_name
from connectors.sglang_servers import random_weights, save_model, sglang_server
from gateway.bodies import CHATS, HELLO, PLAIN, TEMPLATES, TOOL_HISTORY, TOOLS, call, say
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, COMPLETIONS
from tiny_tokenizers import save_chat_tokenizer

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


def test_the_gateway_tokenizes_as_sglang_does(tmp_path):
    model = save_chat_tokenizer(save_model(tmp_path / "model", random_weights(0)))
    (model / "chat_template.jinja").write_text(TEMPLATES["parts"])
    with sglang_server(model, socket_name(), "--skip-server-warmup", has_tokenizer=True) as server:
        prompts = Prompts(str(model), 100_000, engine="sglang")
        server.wait_ready()
        for path, body in [*((CHAT, body) for body in SGLANG_CHATS), *((COMPLETIONS, body) for body in PLAIN)]:
            theirs = server.post("/v1/tokenize", **body).json()["tokens"]
            assert prompts.tokenize(path, body, "ann")[0].tolist() == theirs, body

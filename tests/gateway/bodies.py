"""Requests and chat templates that between them use all that decides a prompt's tokens."""

from tiny_tokenizers import prose

_HEAD = "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{{ 'Think.' if enable_thinking }}"
_CALLS = "{{ m.name }}{{ m.tool_call_id }}{{ m.reasoning_content }}{{ m.tool_calls | tojson if m.tool_calls }}"
_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _CALLS + "CONTENT<|im_end|>\n{% endfor %}"
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endif %}"
)
_TAIL = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "string": _HEAD + _TURNS.replace("CONTENT", "{{ m.content }}") + _TAIL,
    "parts": _HEAD + _TURNS.replace("CONTENT", _PARTS) + _TAIL + "{# It knows the role 'developer'. #}",
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}, "id": "call_1"}


HELLO = [say("user", "Hello")]
TOOLS = [
    {
        "function": {"parameters": {"type": "object", "properties": {"städt": {}}}, "name": "weather"},
        "type": "function",
    },
    {"type": "function", "function": {"name": "time", "strict": True, "description": "Now"}},
]
TOOL_HISTORY = [
    say("user", "Weather?", name="ann"),
    say("assistant", None, tool_calls=[call('{"city": "Köln"}'), call(""), call("{broken")], reasoning="Ask."),
    say("tool", parts("Rain", "9 °C"), tool_call_id="call_1"),
    say("assistant", "Wet.", tool_calls=[]),
    say("user", ""),
]
CHATS = [
    {"messages": HELLO},
    {"messages": [say("system", parts("Be", "brief")), say("user", parts("One", "two"))]},
    {"messages": [say("system", "A"), *HELLO, say("developer", parts("B", "C")), *HELLO]},
    {"messages": TOOL_HISTORY, "tools": TOOLS},
    {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True, "unused": 1}},
    {"messages": HELLO, "add_generation_prompt": False, "add_special_tokens": True},
    {"messages": [*HELLO, say("assistant", "Hi, ")], "add_generation_prompt": False, "continue_final_message": True},
    {"messages": [say(role, prose(turn, 900)) for turn, role in enumerate(["user", "assistant", "user"])]},
]
PLAIN = [{"prompt": " Hello<|im_end|> you"}, {"prompt": prose(0, 3000), "add_special_tokens": False}]

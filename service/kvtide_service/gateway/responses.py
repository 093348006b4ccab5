"""A request to /v1/responses as the chat request that vLLM makes of it, to find its prompt's cached blocks."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, field_validator

from kvtide_service.gateway.fields import Items, parse


class Item(BaseModel):
    type: str = "message"
    role: str = "user"
    content: str | Items[dict[str, Any]] | None = None
    call_id: str = ""
    name: str = ""
    arguments: Any = None
    output: Any = None


class Response(BaseModel):
    input: Items[Item]
    instructions: str = ""
    tools: Items[dict[str, Any]] = []
    reasoning: dict[str, Any] = {}

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, value: object) -> object:
        return [{"content": value}] if isinstance(value, str) else value


def as_chat(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return the body of that chat request. What only the engine knows, such as a stored response, is left out."""
    response = parse(Response, body)
    messages: list[dict[str, Any]] = []
    if response.instructions:
        messages.append({"role": "system", "content": response.instructions})
    for item in response.input:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        else:
            _add_to_assistants_turn(messages, item)
    functions = [tool for tool in response.tools if tool.get("type") == "function"]
    return {
        "messages": messages,
        "tools": [{"function": function} for function in functions] or None,
        "reasoning_effort": response.reasoning.get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "truncate_prompt_tokens": -1 if body.get("truncation") == "auto" else None,
    }


def _add_to_assistants_turn(messages: list[dict[str, Any]], item: Item) -> None:
    """Reasoning, text and tool calls are items of their own here, and one message in a chat."""
    if not messages or messages[-1]["role"] != "assistant" or (item.content and "content" in messages[-1]):
        messages.append({"role": "assistant"})
    turn = messages[-1]
    if item.type == "message":
        turn["content"] = item.content
    elif item.type == "reasoning" and isinstance(item.content, list) and item.content:
        turn["reasoning"] = item.content[0].get("text")
    elif item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function, "type": "function"})

"""The ways in which SGLang applies a chat template differently from vLLM."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvtide_service.gateway.chat import Chat, ChatTemplate, Message, ToolCall, parsed_arguments, texts_of

if TYPE_CHECKING:
    from transformers import TokenizersBackend

FUNCTION_KEYS = "name", "description", "parameters", "strict"
ALWAYS = {"add_generation_prompt": True, "continue_final_message": False, "documents": None}


class SglangTemplate(ChatTemplate):
    def __init__(self, tokenizer: "TokenizersBackend", version: str) -> None:
        super().__init__(tokenizer)
        self._added_to_tools = {"defer_loading": None} if version.startswith("0.") else {}

    def render(self, body: Mapping[str, Any]) -> str:
        """A final text of the assistant's is put after the generation prompt, or else counts as the user's."""
        match messages := body.get("messages"):
            case [*earlier, {"role": "assistant", "content": str(text)}]:
                if body.get("continue_final_message"):
                    return super().render({**body, **ALWAYS, "messages": earlier}) + text
                messages = [*earlier, {"role": "user", "content": text}]
        return super().render({**body, **ALWAYS, "messages": messages})

    def _tools(self, chat: Chat, body: Mapping[str, Any]) -> list[dict[str, Any]] | None:
        """Only those that may be called are shown."""
        functions = [tool["function"] for tool in body["tools"]]
        match body.get("tool_choice"):
            case "none":
                return None
            case {"function": {"name": name}}:
                functions = [function for function in functions if function["name"] == name]
        return [_tool(function) | self._added_to_tools for function in functions] or None

    def _conversation(self, chat: Chat, template: str) -> list[dict[str, Any]]:
        takes_parts = self._takes_parts(template)
        return [_for_template(message, takes_parts) for message in chat.messages]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    """The function's keys stay in the client's order."""
    shown = {key: value for key, value in function.items() if key in FUNCTION_KEYS}
    shown.setdefault("description")
    shown.setdefault("parameters")
    return {"type": "function", "function": shown}


def _for_template(message: Message, takes_parts: bool) -> dict[str, Any]:
    role = message["role"]
    texts = texts_of(message)
    as_parts = takes_parts and role != "tool" and isinstance(message.get("content"), list)
    content = [{"type": "text", "text": text} for text in texts] if as_parts else " ".join(texts)
    shown: dict[str, Any] = {"role": role, "content": content}
    if role != "user":
        keys = "tool_call_id", "name", "reasoning_content"
        shown |= {key: value for key in keys if (value := message.get(key)) is not None}
    if (calls := message.get("tool_calls")) is not None:
        shown["tool_calls"] = list(map(_call, calls))
    return shown


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": parsed_arguments(call["function"])}
    return {"id": call.get("id"), "index": None, "type": "function", "function": function}

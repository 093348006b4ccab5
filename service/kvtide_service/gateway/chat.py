"""A chat request's messages and tools as one text, the way vLLM fills in the model's chat template."""

import inspect
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

from jinja2 import TemplateSyntaxError
from pydantic import BaseModel, Field, ValidatorFunctionWrapHandler, WrapValidator
from typing_extensions import TypedDict  # pydantic takes the one in typing only from Python 3.12

from kvtide_service.gateway.errors import bad_field
from kvtide_service.gateway.fields import Items, parse

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# By the type of a content part, the key that holds its text.
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal", "thinking": "thinking"}
# Claude Code starts its system prompt with this line, which differs in every request. vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"
MAX_CAUSE_CHARS = 200  # an error is logged, and a long one from transformers ends with the whole prompt
# The arguments of `apply_chat_template` that reach the template. The others would change what it returns.
TEMPLATE_ARGUMENTS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


def _content(content: object, check_parts: ValidatorFunctionWrapHandler) -> object:
    """Return content, in any of its forms, as a text or a list of parts."""
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return check_parts(content)


class Part(TypedDict, total=False):
    type: str
    text: str
    refusal: str
    thinking: str


# Templates print tools and tool calls as JSON, so their keys are in the order that vLLM gives them.
class Call(TypedDict):
    arguments: NotRequired[Any]
    name: str


class ToolCall(TypedDict):
    id: NotRequired[str]
    function: Call
    type: NotRequired[str]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude_if=lambda strict: strict is None)


class Tool(BaseModel):
    type: str = "function"
    function: Function


class Message(TypedDict):
    role: str
    content: NotRequired[Annotated[Items[Part], WrapValidator(_content)]]  # or a text, or None
    name: NotRequired[str | None]
    refusal: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[Items[ToolCall] | None]
    tool_call_id: NotRequired[str | None]


class Chat(BaseModel):
    """The fields of a chat request that decide its text."""

    messages: Items[Message] = Field(min_length=1)
    tools: Items[Tool] | None = None
    documents: Items[Annotated[dict[str, str], Field(fail_fast=True)]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - TEMPLATE_ARGUMENTS
        self._takes_parts = lru_cache(self._probe_parts)

    def render(self, body: Mapping[str, Any]) -> str:
        """Return the prompt. Images and other media are left out: only the engine knows their tokens."""
        if not self._tokenizer.chat_template:
            raise bad_field(
                "messages", "The model has no chat template for messages. Give the gateway --chat-template."
            )
        chat = parse(Chat, body)
        variables = self._variables(chat)
        if chat.tools is not None:
            variables["tools"] = self._tools(chat, body)
        try:
            template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            text = self._apply(template, self._conversation(chat, template), **variables)
            text.encode()  # a tool call's JSON can hold half a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template is a program, and raises what it likes
            cause = str(error)[:MAX_CAUSE_CHARS]
            raise bad_field("messages", f"The model's chat template refuses these messages: {cause}") from None
        return text

    def syntax_error(self) -> str | None:
        """Return what is wrong with the template, if it does not compile."""
        try:
            self._apply(self._tokenizer.get_chat_template(), [{"role": "user", "content": ""}])
        except TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        except Exception:  # there is no template, or it refuses only this chat
            pass
        return None

    def reads(self, variable: str) -> bool:
        return variable in str(self._tokenizer.chat_template)  # a model may have several, by name

    def _tools(self, chat: Chat, body: Mapping[str, Any]) -> list[dict[str, Any]] | None:
        return [tool.model_dump() for tool in chat.tools or ()]

    def _conversation(self, chat: Chat, template: str) -> list[dict[str, Any]]:
        knows_developer = '"developer"' in template or "'developer'" in template
        messages = chat.messages if knows_developer else _without_developer(chat.messages)
        takes_parts = self._takes_parts(template)
        return [_for_template(message, takes_parts) for message in messages]

    def _variables(self, chat: Chat) -> dict[str, Any]:
        if reserved := self._reserved & chat.chat_template_kwargs.keys():
            raise bad_field("chat_template_kwargs", f"chat_template_kwargs may not set {min(reserved)}.")
        fields = chat.model_dump(include=TEMPLATE_ARGUMENTS - {"tools"})
        variables = chat.chat_template_kwargs | {name: value for name, value in fields.items() if value is not None}
        if chat.reasoning_effort is not None:
            variables["reasoning_effort"] = chat.reasoning_effort
            variables.setdefault("enable_thinking", chat.reasoning_effort != "none")
        return variables

    def _apply(self, template: str, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **variables))

    def _probe_parts(self, template: str) -> bool:
        """Return whether the template reads content as a list of parts. The others need it as one string."""
        try:
            text = self._apply(template, [{"role": "user", "content": [{"type": "text", "text": "the probe"}]}])
        except Exception:
            return False
        return "the probe" in text and "'the probe'" not in text and '"the probe"' not in text


def texts_of(message: Message) -> list[str]:
    content: Any = message.get("content")
    if isinstance(content, str):
        texts = [content]
    else:
        texts = [part.get(TEXT_KEYS[part["type"]], "") for part in content or () if part.get("type") in TEXT_KEYS]
    if message["role"] == "system":
        texts = [text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts]
    refusal = message.get("refusal")
    return [refusal] if refusal and not any(texts) else texts


def _without_developer(messages: list[Message]) -> list[Message]:
    """For a template that lacks the developer's role, make those messages and the system's into one, which is first."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    instructions = ("\n".join(texts_of(message)) for message in messages if message["role"] in ("system", "developer"))
    system = Message(role="system", content=[Part(type="text", text="\n\n".join(filter(None, instructions)))])
    return [system, *(message for message in messages if message["role"] not in ("system", "developer"))]


def _for_template(message: Message, takes_parts: bool) -> dict[str, Any]:
    role = message["role"]
    texts = texts_of(message)
    shown: dict[str, Any] = {"role": role}
    if takes_parts and role != "tool":
        shown["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        shown["content"] = "\n".join(filter(None, texts))
    if calls := message.get("tool_calls"):
        shown["tool_calls"] = list(map(_call, calls))
    if (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
        shown["reasoning"] = shown["reasoning_content"] = reasoning
    return shown | {key: value for key in ("tool_call_id", "name") if (value := message.get(key)) is not None}


def _call(call: ToolCall) -> dict[str, Any]:
    return {**call, "function": {"arguments": parsed_arguments(call["function"]), "name": call["function"]["name"]}}


def parsed_arguments(call: Call) -> dict[str, Any]:
    """The API has arguments as JSON text, and templates want an object. A model's broken JSON counts as none."""
    arguments = call.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    return arguments if isinstance(arguments, dict) else {}

"""The fields that hosted ranks apply. Any other gets a 400, unless its value asks for nothing."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from kvtide.core.batch import MAX_TOP_LOGPROBS
from kvtide.core.protocol.request import MAX_STOP_TOKENS
from kvtide_service.gateway.chat import TEXT_KEYS, Chat, ChatTemplate, Message
from kvtide_service.gateway.demand import COMPLETION_TOKENS
from kvtide_service.gateway.errors import ApiError, bad_field
from kvtide_service.gateway.fields import Items, parse
from kvtide_service.gateway.prompts import Tokenizing
from kvtide_service.gateway.request import CHAT, REQUEST_FIELDS
from kvtide_service.limits import MAX_NAME_BYTES

MAX_CHOICES = 1024  # of all a request's prompts together
MAX_STOPS = 64
MAX_STOP_CHARS = 1024

# Clients send these by default. Each is accepted only with a value that leaves the answer as it is.
NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "prompt_cache_options": [{}, {"mode": "implicit"}],
    "prompt_cache_retention": ["in_memory"],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],  # no answer has a tool call
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
LABELS = {"model", "user", "safety_identifier", "metadata", "prompt_cache_key"}  # they ask nothing of the answer


class StreamOptions(BaseModel, extra="allow"):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Options(BaseModel, strict=True):
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=1e6)
    top_p: float = Field(1, ge=0, le=1)  # as in OpenAI's API, 0 leaves only the likeliest token
    top_k: int = Field(0, ge=-1, lt=1 << 63)
    seed: int | None = None
    stop: Annotated[Items[Stop], BeforeValidator(_listed)] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Items[Annotated[int, Field(ge=0, lt=1 << 32)]] = Field([], max_length=MAX_STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def most_tokens(self) -> int | None:
        """Of each answer. None leaves it as many as fit."""
        raise NotImplementedError

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens come with each token's logprob. None asks for no logprobs."""
        raise NotImplementedError


class PlainOptions(Options):
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def most_tokens(self) -> int:
        return self.max_tokens or COMPLETION_TOKENS

    @property
    def likeliest(self) -> int | None:
        return self.logprobs


class ChatOptions(Options):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


_COMMON_FIELDS = {*LABELS, *REQUEST_FIELDS, *Tokenizing.model_fields}
_CHAT_FIELDS = {*_COMMON_FIELDS, *ChatOptions.model_fields, *Chat.model_fields}
_PLAIN_FIELDS = {*_COMMON_FIELDS, *PlainOptions.model_fields, "prompt"}


def read_options(path: str, body: Mapping[str, Any]) -> Options:
    """Return how to generate, or raise a 400 that names a field which hosted ranks would not apply."""
    known = _CHAT_FIELDS if path == CHAT else _PLAIN_FIELDS
    for name, value in body.items():
        if not (name in known or value is None or value in NEUTRAL.get(name, ())):
            raise _unsupported(name, f", or set it to {json.dumps(NEUTRAL[name][0])}" if name in NEUTRAL else "")
    if body.get("tools") and body.get("tool_choice") != "none":
        reason = (
            'Hosted ranks have no parser for tool calls. To show tools to the model only, set tool_choice to "none".'
        )
        raise bad_field("tools", f"tools cannot be called. {reason}")
    options: Options = parse(ChatOptions, body) if path == CHAT else parse(PlainOptions, body)
    if body.get("top_logprobs") and options.likeliest is None:
        raise bad_field("top_logprobs", "top_logprobs needs logprobs to be true.")
    if body.get("stream_options") and not options.stream:
        raise bad_field("stream_options", "stream_options needs stream to be true.")
    for name, value in (options.stream_options.model_extra or {}).items():
        if value:
            raise _unsupported(f"stream_options.{name}")
    cannot_stop = options.ignore_eos and not (options.stop or options.stop_token_ids)
    if options.min_tokens and not (cannot_stop and options.min_tokens <= (options.most_tokens or 0)):
        raise _unsupported("min_tokens", ", or set ignore_eos, no stop, and max_tokens to at least as many")
    return options


def check_chat(body: Mapping[str, Any], template: ChatTemplate) -> None:
    """Refuse what the prompt leaves out. Call it once the body has been tokenized, which checks its shape."""
    for index, message in enumerate(body["messages"]):
        for name in message.keys() - Message.__annotations__.keys():
            if message[name]:
                raise _unsupported(f"messages[{index}].{name}")
        for place, part in enumerate(message["content"] if isinstance(message.get("content"), list) else ()):
            if isinstance(part, dict) and TEXT_KEYS.get(part.get("type", "")) not in part:
                name = f"messages[{index}].content[{place}]"
                raise bad_field(name, f"{name} is a part of type {part.get('type')!r}. Hosted ranks take only text.")
    variables = {f"chat_template_kwargs.{name}": [name] for name in body.get("chat_template_kwargs") or ()}
    if body.get("documents"):
        variables["documents"] = ["documents"]
    if body.get("reasoning_effort"):
        variables["reasoning_effort"] = ["reasoning_effort", "enable_thinking"]
    for field, names in variables.items():
        if not any(map(template.reads, names)):
            raise bad_field(field, f"{field} would have no effect: the model's chat template does not read it.")


def _unsupported(name: str, alternative: str = "") -> ApiError:
    name = name[:MAX_NAME_BYTES]
    return bad_field(name, f"{name} is not supported in front of hosted ranks. Leave it out{alternative}.")

"""A request's body as token ids, the same that the engine will make of it."""

import asyncio
from array import array
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from pydantic import BaseModel, Field

from kvtide_service.gateway.chat import ChatTemplate
from kvtide_service.gateway.encoder import Encoder, Tokens, TooLong
from kvtide_service.gateway.errors import ApiError, bad_field
from kvtide_service.gateway.fields import parse
from kvtide_service.gateway.request import CHAT, COMPLETIONS, RESPONSES, ApiRequest
from kvtide_service.gateway.responses import as_chat
from kvtide_service.gateway.sglang_chat import SglangTemplate
from kvtide_service.gateway.vocabulary import Vocabulary

INLINE_BYTES = 2048  # a body this short takes under a millisecond, and a thread would add to that
THREADS = 4
MAX_PROMPTS = 1024  # in one request

_threads = ThreadPoolExecutor(THREADS, "tokenize")


class Tokenizing(BaseModel):
    """The fields that say how a request's text becomes its tokens."""

    add_special_tokens: bool | None = None  # by default only for a plain prompt: a chat template writes its own
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 stands for the model's context
    truncation_side: Literal["left", "right"] = "left"


class Prompts:
    """The tokenizer and the chat template of one model. Making it reads files, and may download them."""

    def __init__(self, model: str, max_seq_len: int, chat_template: str | None = None, engine: str = "") -> None:
        """`model` is a hub name or a folder. `chat_template` is Jinja text that replaces the model's own.

        `engine` is as in a Description. Hosted ranks get vLLM's tokens.
        """
        from transformers import AutoTokenizer, TokenizersBackend  # it takes seconds to import

        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if not isinstance(tokenizer, TokenizersBackend):
            raise ValueError(f"{model} has no tokenizer.json. Name a folder or a model that has one with --tokenizer.")
        if chat_template and not engine:  # an engine puts a file's byte-order mark into every prompt, so it stays then
            chat_template = chat_template.removeprefix("\N{BYTE ORDER MARK}")
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        self.tokenizer = tokenizer.backend_tokenizer
        kind, _, version = engine.partition(" ")
        self.template = SglangTemplate(tokenizer, version) if kind == "sglang" else ChatTemplate(tokenizer)
        self.vocabulary = Vocabulary(self.tokenizer)
        self._encoder = Encoder(self.tokenizer)
        self._max_seq_len = max_seq_len

    async def tokens(self, request: ApiRequest) -> list[Tokens]:
        """Return the tokens of each of the request's prompts. A long request does not hold up the event loop."""
        arguments = request.path, request.body, (request.caller, request.salt)
        if request.size_bytes <= INLINE_BYTES:
            return self.tokenize(*arguments)
        return await asyncio.get_running_loop().run_in_executor(_threads, self.tokenize, *arguments)

    def tokenize(self, path: str, body: Mapping[str, Any], owner: Hashable) -> list[Tokens]:
        """As `tokens`, in this thread. Requests with an equal `owner` reuse each other's work."""
        body = as_chat(body) if path == RESPONSES else body
        options = parse(Tokenizing, body)
        prompts = plain_prompts(body.get("prompt")) if path == COMPLETIONS else [self.template.render(body)]
        special = path == COMPLETIONS if options.add_special_tokens is None else options.add_special_tokens
        limit = self._max_seq_len if options.truncate_prompt_tokens is None else None
        try:
            encoded = [self._encoder.encode(p, owner, special, limit) if isinstance(p, str) else p for p in prompts]
        except TooLong:
            raise too_long(path, "far more tokens", self._max_seq_len) from None
        return [self._truncated(tokens, options) for tokens in encoded]

    def _truncated(self, tokens: Tokens, options: Tokenizing) -> Tokens:
        keep = self._max_seq_len if options.truncate_prompt_tokens == -1 else options.truncate_prompt_tokens
        if keep is None or keep >= len(tokens):
            return tokens
        return tokens[len(tokens) - keep :] if options.truncation_side == "left" else tokens[:keep]


def too_long(path: str, size: str, max_seq_len: int) -> ApiError:
    """Agent frameworks look for this code and these words, and then shorten their conversation."""
    field = {CHAT: "messages", COMPLETIONS: "prompt"}.get(path, "input")
    message = f"This model's maximum context length is {max_seq_len} tokens, and {field} has {size}."
    return ApiError(400, message, param=field, code="context_length_exceeded")


def plain_prompts(prompt: object) -> "list[str | Tokens]":
    """Return the prompts in the `prompt` field, which is a text, token ids, or a list of either."""
    several = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else None
    prompts: list[Any] = several or [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise bad_field("prompt", f"prompt lists {len(prompts):,} prompts, and the limit is {MAX_PROMPTS:,}.")
    try:
        return [one if isinstance(one, str) else array("I", one) for one in prompts]
    except (TypeError, OverflowError):
        raise bad_field("prompt", "prompt must be a text, a list of token ids, or a list of either.") from None

"""OpenAI's chat completions, streamed or whole, in front of a kvtide service. It has no authentication of its own.

pip install starlette uvicorn
python examples/openai_frontend.py [ADDRESS [PORT]]
"""

import json
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal, Self

import uvicorn
from pydantic import BaseModel, Field, ValidationError, model_validator
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from kvtide_service import AsyncClient, Event, InvalidRequest, KVTideError, Overloaded, Result


class Chat(BaseModel, extra="forbid"):
    """An option that is not applied, such as `stop` or `tools`, is refused."""

    model: str = ""  # the answer names the one that the service runs
    user: str = ""
    n: Literal[1] = 1
    stream_options: dict[str, bool] | None = None  # the last chunk always has the usage
    messages: list[dict[str, str]] = Field(min_length=1)
    stream: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


class Model:
    """The service's description and its tokenizer."""

    service = None

    async def refresh(self, kv: AsyncClient) -> None:
        service = await kv.describe()
        if service != self.service:
            self.tokenizer = None  # if the new one does not load, the old one must not serve
            self.tokenizer = AutoTokenizer.from_pretrained(service.model)
            self.service = service


def frontend(address: str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Any]]:
        async with AsyncClient(address) as kv:
            await kv.wait_ready(timeout=600)
            model = Model()
            await model.refresh(kv)
            yield {"kv": kv, "model": model}

    routes = [Route("/v1/chat/completions", complete, methods=["POST"])]
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers={ValidationError: fail, KVTideError: fail})


async def complete(request: Request) -> Response:
    chat = Chat.model_validate_json(await request.body())
    kv = request.state.kv
    model = request.state.model
    described = model.service
    try:
        return await answer(chat, kv, model)
    except InvalidRequest:
        await model.refresh(kv)  # the service may have come back with another model. The caller has had no token yet
        if model.service == described:
            raise
    return await answer(chat, kv, model)


async def answer(chat: Chat, kv: AsyncClient, model: Model) -> Response:
    service = model.service
    tokenizer = model.tokenizer
    prompt = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, return_dict=False)
    most = chat.max_completion_tokens or chat.max_tokens or max(1, min(1024, service.max_seq_len - len(prompt)))
    options = {"temperature": chat.temperature, "top_p": chat.top_p, "seed": chat.seed}
    if chat.logprobs:
        options["logprobs"] = chat.top_logprobs or 0
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": service.model}

    def body(kind: str, choice: dict[str, Any], result: Result | None) -> dict[str, Any]:
        choices = [{"index": 0, "finish_reason": result and result.finish_reason, **choice}]
        return head | {"object": kind, "choices": choices, "usage": result and usage(len(prompt), result)}

    if not chat.stream:
        result = await kv.generate(prompt, most, **options)
        message = {"role": "assistant", "content": tokenizer.decode(result.tokens, skip_special_tokens=True)}
        return JSONResponse(
            body("chat.completion", {"message": message, "logprobs": logprobs(tokenizer, result)}, result)
        )

    async def chunks(event: Event | None) -> AsyncIterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)  # it holds back a character that spans tokens
        try:
            while event:
                text = "".join(decoder.step(tokenizer.backend_tokenizer, token) or "" for token in event.tokens)
                delta = {"delta": {"role": "assistant", "content": text}, "logprobs": logprobs(tokenizer, event)}
                yield f"data: {json.dumps(body('chat.completion.chunk', delta, event.result))}\n\n"
                event = await anext(events, None)
            yield "data: [DONE]\n\n"
        finally:
            await events.aclose()  # if the caller has hung up, this frees its KV

    events = kv.stream(prompt, most, **options)
    return StreamingResponse(chunks(await anext(events)), media_type="text/event-stream")  # a refusal is raised here


def logprobs(tokenizer: Any, part: Event | Result) -> dict[str, Any] | None:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = tokenizer.decode([token])
        whole = "\ufffd" not in text  # or the token is a part of a character, whose bytes the text does not give
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(text.encode()) if whole else None}

    if part.logprobs is None:
        return None
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in zip(part.tokens, part.logprobs, part.top_logprobs, strict=True)
    ]
    return {"content": content}


def usage(prompt_tokens: int, result: Result) -> dict[str, Any]:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(result.tokens)}
    return counts | {
        "total_tokens": sum(counts.values()),
        "prompt_tokens_details": {"cached_tokens": result.cached.total},
    }


async def fail(request: Request, error: Exception) -> Response:
    status = (
        400 if isinstance(error, ValidationError | InvalidRequest) else 429 if isinstance(error, Overloaded) else 503
    )
    return JSONResponse({"error": {"message": str(error)}}, status)


def main(address: str = "127.0.0.1:50051", port: str = "8000") -> None:
    uvicorn.run(frontend(address), host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])

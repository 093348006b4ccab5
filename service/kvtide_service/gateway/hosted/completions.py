"""Running a request's choices on the service, and answering with them whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Self

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError
from kvtide_service.client.requests import sibling_seed
from kvtide_service.gateway.encoder import Tokens
from kvtide_service.gateway.errors import bad_field
from kvtide_service.gateway.hosted.choice import Choice, Piece
from kvtide_service.gateway.hosted.formats import ChatFormat, Json, PlainFormat, WholeAnswer, usage
from kvtide_service.gateway.hosted.options import MAX_CHOICES, Options, check_chat, read_options
from kvtide_service.gateway.prompts import Prompts, too_long
from kvtide_service.gateway.request import CHAT, ApiRequest
from kvtide_service.gateway.vocabulary import Vocabulary
from kvtide_service.limits import MAX_PROMPT_TOKENS


async def complete(request: ApiRequest, prompts: Prompts, description: pb.Description) -> Json:
    """Return the whole response. Cancelling the task frees the request's room."""
    completion = await Completion.read(request, prompts, description)
    answers = [WholeAnswer(completion.format, choice) for choice in completion.choices]
    async with aclosing(completion.pieces()) as pieces:
        async for piece in pieces:
            answers[piece.choice.index].add(piece)
    choices = [answer.json() for answer in answers]
    return completion.head(completion.format.whole_object) | {"choices": choices, "usage": completion.usage()}


async def stream(request: ApiRequest, prompts: Prompts, description: pb.Description) -> AsyncGenerator[Json]:
    """Yield the response's chunks. A refusal is raised before the first. Closing it frees the request's room."""
    completion = await Completion.read(request, prompts, description)
    wanted = completion.options.stream_options
    head = completion.head(completion.format.chunk_object) | ({"usage": None} if wanted.include_usage else {})
    started = set()
    async with aclosing(completion.pieces()) as pieces:
        async for piece in pieces:
            chunk = head | {"choices": [completion.format.chunk(piece, is_first=piece.choice not in started)]}
            started.add(piece.choice)
            if wanted.continuous_usage_stats:
                chunk["usage"] = usage([piece.choice], 1, with_cached=False)
            yield chunk
    if wanted.include_usage:
        yield head | {"choices": [], "usage": completion.usage()}


class Completion:
    """A checked request. Each of its prompts has `n` choices, and each choice is one request to the service."""

    @classmethod
    async def read(cls, request: ApiRequest, prompts: Prompts, description: pb.Description) -> Self:
        options = read_options(request.path, request.body)
        tokens = await prompts.tokens(request)
        if request.path == CHAT:
            check_chat(request.body, prompts.template)
        if len(tokens) * options.n > MAX_CHOICES:
            raise bad_field("n", f"n asks for {len(tokens) * options.n:,} choices, and the limit is {MAX_CHOICES:,}.")
        if (total := sum(map(len, tokens)) * options.n) > MAX_PROMPT_TOKENS:  # each choice is sent with its prompt
            raise bad_field("n", f"n times the prompts' tokens is {total:,}, and the limit is {MAX_PROMPT_TOKENS:,}.")
        for prompt in tokens:
            if not prompt:
                raise bad_field("prompt", "prompt has no tokens, and needs at least one.")
            if len(prompt) + (options.most_tokens or 1) > description.max_seq_len:
                asked = f"{len(prompt):,} tokens, and with max_tokens {len(prompt) + (options.most_tokens or 1):,}"
                raise too_long(request.path, asked, description.max_seq_len)
        return cls(request, options, tokens, prompts.vocabulary, description)

    def __init__(
        self,
        request: ApiRequest,
        options: Options,
        prompts: list[Tokens],
        vocabulary: Vocabulary,
        description: pb.Description,
    ) -> None:
        self.options = options
        self.format = (ChatFormat if request.path == CHAT else PlainFormat)(vocabulary, options.likeliest is not None)
        self._request = request
        self._description = description
        self._prompts = [prompt for prompt in prompts for _ in range(options.n)]
        eos = set(description.eos_tokens)
        self.choices = [Choice(i, len(prompt), options, vocabulary, eos) for i, prompt in enumerate(self._prompts)]

    def head(self, kind: str) -> Json:
        model = self._description.served_name
        return {"id": self._request.id, "object": kind, "created": int(time.time()), "model": model}

    def usage(self) -> Json:
        return usage(self.choices, self.options.n)

    def pieces(self) -> AsyncGenerator[Piece]:
        """Yield the pieces of all choices as they come. The first error ends them all."""
        return self._run(self.choices[0]) if len(self.choices) == 1 else self._run_all()

    async def _run_all(self) -> AsyncGenerator[Piece]:
        arrived: asyncio.Queue[Piece | Exception] = asyncio.Queue(1)

        async def forward(choice: Choice) -> None:
            try:
                async with aclosing(self._run(choice)) as pieces:
                    async for piece in pieces:
                        await arrived.put(piece)
            except Exception as error:
                await arrived.put(error)

        tasks = [asyncio.create_task(forward(choice)) for choice in self.choices]
        unfinished = len(tasks)
        try:
            while unfinished:
                if isinstance(piece := await arrived.get(), Exception):
                    raise piece
                if piece.finish_reason:
                    unfinished -= 1
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def _run(self, choice: Choice) -> AsyncGenerator[Piece]:
        request, options, prompt = self._request, self.options, self._prompts[choice.index]
        request_id = request.id if len(self.choices) == 1 else f"{request.id}/{choice.index}"
        sibling = choice.index % options.n
        events = request.kv.stream(
            prompt,
            options.most_tokens or max(1, self._description.max_request_tokens - len(prompt)),
            request_id=request_id,
            salt=request.salt,
            session=request.session,
            ends_session=request.session_ends,
            timeout=None if options.stream else request.left_s,
            start_timeout=request.left_s if options.stream else None,  # a stream's deadline is for its first chunk
            temperature=options.temperature,
            top_k=options.top_k if options.top_p else 1,
            top_p=options.top_p or 1,
            seed=None if options.seed is None or options.seed == -1 else sibling_seed(options.seed, sibling),
            ignore_eos=options.ignore_eos,
            stop_tokens=options.stop_token_ids,
            logprobs=options.likeliest,
            priority=request.queue_priority(self._description.engine),
            trace=request.trace,
        )
        async with aclosing(events):
            async for event in events:
                if choice.stopped and not event.result:
                    continue
                yield choice.add(event)
                if choice.stopped and not event.result:
                    with suppress(KVTideError):  # it may have ended by itself. If not, its stream says what is wrong
                        await request.kv.stop(request_id)

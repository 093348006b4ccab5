"""Choices and usage, as OpenAI's JSON has them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from kvtide_service.gateway.hosted.choice import Choice, Piece, TokenLogprobs
from kvtide_service.gateway.vocabulary import Vocabulary

Json = dict[str, Any]
Logprobs = dict[str, Any]  # each value is a list with an item for each token, or None

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class PlainFormat:
    whole_object = chunk_object = "text_completion"

    def __init__(self, vocabulary: Vocabulary, with_logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._with_logprobs = with_logprobs

    def whole(self, piece: Piece, logprobs: Logprobs | None) -> Json:
        return _choice(piece, "text", piece.text, logprobs)

    def chunk(self, piece: Piece, is_first: bool) -> Json:
        return self.whole(piece, self.logprobs(piece))

    def logprobs(self, piece: Piece) -> Logprobs | None:
        return self._logprobs(piece.logprobs) if self._with_logprobs else None

    def _logprobs(self, entries: list[TokenLogprobs]) -> Logprobs:
        def by_text(entry: TokenLogprobs) -> dict[str, float]:
            """The sampled token is always among them. Of tokens with the same text, the likeliest counts."""
            texts: dict[str, float] = {}
            for token, logprob in (entry.likeliest | {entry.token: entry.logprob}).items():
                texts.setdefault(self._vocabulary.text(token), max(logprob, LEAST_LOGPROB))
            return texts

        return {
            "tokens": [self._vocabulary.text(entry.token) for entry in entries],
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [_serialized(by_text(entry)) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatFormat(PlainFormat):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, piece: Piece, logprobs: Logprobs | None) -> Json:
        return _choice(piece, "message", {"role": "assistant", "content": piece.text, "refusal": None}, logprobs)

    def chunk(self, piece: Piece, is_first: bool) -> Json:
        delta = {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        return _choice(piece, "delta", delta, self.logprobs(piece))

    def _logprobs(self, entries: list[TokenLogprobs]) -> Logprobs:
        def described(token: int, logprob: float) -> Json:
            text = self._vocabulary.text(token)
            return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(self._vocabulary[token])}

        content = [
            _serialized(described(token, logprob) | {"top_logprobs": [described(*pair) for pair in likeliest.items()]})
            for token, logprob, likeliest, _ in entries
        ]
        return {"content": content, "refusal": None}


class WholeAnswer:
    """A choice that is not streamed. Its logprobs are formatted as they come, or its end would hold up every stream."""

    def __init__(self, format: PlainFormat, choice: Choice) -> None:
        self._format = format
        self._last = Piece(choice)
        self._texts: list[str] = []
        self._logprobs = format.logprobs(self._last)

    def add(self, piece: Piece) -> None:
        self._last = piece
        self._texts.append(piece.text)
        if self._logprobs and (more := self._format.logprobs(piece)):
            for name, items in more.items():
                if items:
                    self._logprobs[name] += items

    def json(self) -> Json:
        return self._format.whole(replace(self._last, text="".join(self._texts)), self._logprobs)


def _choice(piece: Piece, key: str, content: object, logprobs: Logprobs | None) -> Json:
    return {"index": piece.choice.index, key: content, "logprobs": logprobs, "finish_reason": piece.finish_reason}


def _serialized(value: Json) -> orjson.Fragment:
    """Return it as bytes, which take less memory than its objects and no time of the garbage collector."""
    return orjson.Fragment(bytes(memoryview(orjson.dumps(value))))  # the copy drops the spare room of orjson's buffer


def usage(choices: Sequence[Choice], n: int, with_cached: bool = True) -> Json:
    """A prompt counts once for its `n` choices. They hit each other's blocks, so the least of their hits counts."""
    by_prompt = [choices[start : start + n] for start in range(0, len(choices), n)]
    prompt_tokens = sum(siblings[0].prompt_tokens for siblings in by_prompt)
    completion_tokens = sum(choice.completion_tokens for choice in choices)
    counts: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    if with_cached:
        cached_tokens = sum(min(choice.cached_tokens for choice in siblings) for siblings in by_prompt)
        counts["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    return counts

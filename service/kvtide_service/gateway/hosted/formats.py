"""Choices and usage, as OpenAI's JSON has them."""

from collections.abc import Sequence
from typing import Any

from kvtide_service.gateway.hosted.choice import Choice, Piece, TokenLogprobs
from kvtide_service.gateway.vocabulary import Vocabulary

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class PlainFormat:
    whole_object = chunk_object = "text_completion"

    def __init__(self, vocabulary: Vocabulary, with_logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._with_logprobs = with_logprobs

    def whole(self, piece: Piece) -> Json:
        return self._choice(piece, "text", piece.text)

    def chunk(self, piece: Piece, is_first: bool) -> Json:
        return self.whole(piece)

    def _choice(self, piece: Piece, key: str, content: object) -> Json:
        return {
            "index": piece.choice.index,
            key: content,
            "logprobs": self._logprobs(piece.logprobs) if self._with_logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def by_text(entry: TokenLogprobs) -> dict[str, float]:
            """The sampled token is always among them. Of tokens with the same text, the likeliest counts."""
            texts: dict[str, float] = {}
            for token, logprob in (entry.likeliest | {entry.token: entry.logprob}).items():
                texts.setdefault(self._vocabulary.text(token), max(logprob, LEAST_LOGPROB))
            return texts

        return {
            "tokens": [self._vocabulary.text(entry.token) for entry in entries],
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [by_text(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatFormat(PlainFormat):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, piece: Piece) -> Json:
        return self._choice(piece, "message", {"role": "assistant", "content": piece.text})

    def chunk(self, piece: Piece, is_first: bool) -> Json:
        delta = {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        return self._choice(piece, "delta", delta)

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def described(token: int, logprob: float) -> Json:
            text = self._vocabulary.text(token)
            return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(self._vocabulary[token])}

        content = [
            described(token, logprob) | {"top_logprobs": [described(*pair) for pair in likeliest.items()]}
            for token, logprob, likeliest, _ in entries
        ]
        return {"content": content}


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

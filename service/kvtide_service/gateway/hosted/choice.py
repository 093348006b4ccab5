"""One answer to one prompt, from the service's events to pieces of text."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtide_service.client.results import Event
from kvtide_service.gateway.hosted.options import Options
from kvtide_service.gateway.hosted.text import AnswerText
from kvtide_service.gateway.vocabulary import Vocabulary


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]
    offset: int  # of the token in the answer's text, in characters


@dataclass(slots=True)
class Piece:
    """What one chunk of a stream says about a choice."""

    choice: "Choice"
    text: str = ""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    def __init__(self, index: int, prompt_tokens: int, options: Options, vocabulary: Vocabulary, eos: Set[int]) -> None:
        self.index = index
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0  # up to the one that completes a stop string
        self.cached_tokens = 0  # known at its end
        self._vocabulary = vocabulary
        self._text = AnswerText(options.stop, options.include_stop_str_in_output)
        self._skipped = vocabulary.special if options.skip_special_tokens else frozenset[int]()
        ends = {*options.stop_token_ids, *(() if options.ignore_eos else eos)}
        self._unwritten_ends = set() if options.include_stop_str_in_output else ends

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended it. The service does not know, and may send more tokens."""
        return self._text.stopped

    def add(self, event: Event) -> Piece:
        piece = Piece(self)
        for place, token in enumerate(event.tokens):
            if self.stopped:
                break
            self.completion_tokens += 1
            if event.logprobs and event.top_logprobs:
                entry = TokenLogprobs(token, event.logprobs[place], event.top_logprobs[place], self._text.length)
                piece.logprobs.append(entry)
            if token not in self._skipped and token not in self._unwritten_ends:
                piece.text += self._text.add(self._vocabulary[token])
        if event.result:
            if not self.stopped:
                piece.text += self._text.add(b"", last=True)
            piece.finish_reason = "stop" if self.stopped else event.result.finish_reason
            self.cached_tokens = event.result.cached.total
        return piece

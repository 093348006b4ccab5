"""Reading SGLang's requests, from a thread that is not its scheduler's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.connector import LoadRow
from kvtide.core.protocol.lease import lease_tag


class Snapshot(NamedTuple):
    """The scheduler between two steps."""

    requests: Sequence[object] = ()  # SGLang's own objects, waiting or running. Some are there twice, or have finished
    held_tokens: int = 0
    cached_tokens: int = 0
    steps: int = 0
    flushes: int = 0
    paused: bool = True  # until its loop has begun


class EngineRequest:
    def __init__(self, request: Any) -> None:
        self._request = request
        self.identity = id(request)
        self.salt: str = getattr(request, "_user_cache_salt", request.cache_salt) or ""  # from 1.0
        self.lease_tag = lease_tag(request.rid, self.salt)
        sampling = request.sampling_params
        self.max_tokens: int = max(1, sampling.max_new_tokens or 0)
        self._exact = bool(sampling.ignore_eos and not (sampling.stop_strs or sampling.stop_regex_strs))

    @property
    def has_keys(self) -> bool:
        """Whether its tokens and its salt are all that SGLang's cache knows it by. An adapter sets the extra key."""
        request = self._request
        return not request.extra_key and request.multimodal_inputs is None and request.input_embeds is None

    @property
    def generated(self) -> int:
        return len(self._request.output_ids)

    @property
    def finished(self) -> bool:
        return bool(self._request.finished())

    @property
    def could_stop(self) -> bool:
        aborted = not self.finished or type(self._request.finished_reason).__name__ == "FINISH_ABORT"
        return not (self._exact or aborted)

    def prompt(self) -> Tokens:
        return _tokens(self._request.origin_input_ids[:])

    def computed_tokens(self) -> Tokens:
        """Return all its tokens but the last, which is never run."""
        return _tokens([*self._request.origin_input_ids, *self._request.output_ids[:-1]])

    def hits(self) -> tuple[int, int]:
        """Return the tokens that it found in SGLang's own tiers, and in kvtide's."""
        request = self._request
        return max(0, request.cached_tokens - request.cached_tokens_storage), request.cached_tokens_storage

    def load(self) -> LoadRow:
        prompt, generated = len(self._request.origin_input_ids), self.generated
        computed = prompt + generated - 1 if generated and not self._request.is_retracted else 0
        return prompt, generated, max(1, self.max_tokens - generated), self._exact, computed, self.lease_tag


def _tokens(copy: Sequence[int]) -> Tokens:
    """Only of a copy, since SGLang cannot append to an array while numpy reads it."""
    return np.array(copy, np.int64).astype(np.uint32)

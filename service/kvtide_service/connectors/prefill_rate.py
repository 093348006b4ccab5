"""How long an engine takes for a token of a prompt, which decides whether the store is worth waiting for."""

import math
from collections import deque
from statistics import median

MIN_TOKENS = 256  # of prompts in a step, for the step's time to be taken as theirs
SAMPLES = 9
MIN_SAMPLES = 3


class PrefillRate:
    """A step is timed until the next one is scheduled. The engine may have been idle in between, hence the median."""

    def __init__(self) -> None:
        self.token_s = math.inf  # while it is not known
        self._samples: deque[float] = deque(maxlen=SAMPLES)
        self._tokens = 0
        self._began_s = 0.0

    def scheduled(self, prompt_tokens: int, now_s: float) -> dict[str, int]:
        """Note a step. Returns what to add to the rank's counters, from which the coordinator takes the same rate."""
        counters = {}
        if self._tokens >= MIN_TOKENS:
            self._samples.append((now_s - self._began_s) / self._tokens)
            if len(self._samples) >= MIN_SAMPLES:
                self.token_s = median(self._samples)
                counters = {"prefill_tokens": self._tokens, "prefill_ns": int(self._tokens * self.token_s * 1e9)}
        self._tokens = prompt_tokens
        self._began_s = now_s
        return counters

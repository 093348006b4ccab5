"""What it costs the coordinator to look for prefix breaks, beside hashing the same prompt."""

import argparse
import statistics
import time

import numpy as np
from tables import arguments_for, print_table

from kvtide.core.coordinator.prefix_breaks import PrefixBreaks
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.request import new_request

BLOCK = 32
KINDS = "hashing", "a new prompt", "its next turn", "a broken prefix"


def cost(arguments):
    yield "tokens", *(f"{kind}, µs" for kind in KINDS)
    random = np.random.default_rng(0)
    for length in arguments.lengths:
        breaks, times = PrefixBreaks({"": 1.0}), []
        for _ in range(arguments.prompts):
            tokens = (random.zipf(1.1, length) % 100_000).astype(np.uint32)
            earlier = length * 49 // 50
            _, new_us, _ = observe(breaks, tokens[:earlier], 0)
            hash_us, turn_us, _ = observe(breaks, tokens, earlier)
            _, broken_us, found = observe(breaks, np.insert(tokens, 50, 100_000), BLOCK)
            assert found.token == 50
            times.append((hash_us, new_us, turn_us, broken_us))
        yield f"{length:,}", *(f"{statistics.median(column):.0f}" for column in zip(*times, strict=True))


def observe(breaks, tokens, known_tokens):
    """The microseconds to hash a prompt and to look for its break, and that break."""
    start = time.perf_counter()
    entry = RequestState(new_request(0, tokens, 1, b"r" * 32, BLOCK, reuse=True), 0)
    hash_s = time.perf_counter() - start
    set(entry.request.keys)  # Python keeps these hashes, and placement has computed them by now
    start = time.perf_counter()
    found = breaks.observe(entry, known_tokens, BLOCK)
    return 1e6 * hash_s, 1e6 * (time.perf_counter() - start), found


if __name__ == "__main__":
    sizes = {"lengths": (1000, 12_000, 100_000), "prompts": 200}, {"lengths": (1000,), "prompts": 3}
    print_table("cost", cost(arguments_for(argparse.ArgumentParser(description=__doc__), {"cost": cost}, *sizes)))

"""What to send to a simulated cluster, and when."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.footprint import Footprint
from kvtide.sim.traces import TraceBlocks, TraceRequest


@dataclass(frozen=True)
class Workload:
    requests: Sequence[TraceRequest]
    concurrency: int | None = None  # clients that each send when their last request ends; else arrivals are as recorded
    ramp_s: float = 0
    speedup: float = 1
    max_new_tokens: int | None = None  # a loose cap that every request declares, in place of its real length
    reuse: bool = True
    agents: int | None = None  # in place of `concurrency`: clients that each send one conversation, turn by turn
    timeout_s: float = math.inf  # each request's deadline, from when it is sent. Its agent then goes on to the next
    session_hints: bool = False  # whether a turn names its conversation, and says if it is the last

    @property
    def clients(self) -> int | None:
        return self.agents or self.concurrency

    def conversations(self) -> list[list[TraceRequest]]:
        """The requests that a client sends in a row. Without agents, each request stands alone."""
        turns = defaultdict(list)
        for index, request in enumerate(self.requests):
            named = self.agents and request.conversation is not None
            turns[request.conversation if named else ("alone", index)].append(request)
        return list(turns.values())


def synthetic(
    count: int, prompt_tokens: int, output_tokens: int, spread: float = 0, seed: int = 0
) -> list[TraceRequest]:
    """Requests that share nothing. With a spread, their lengths are log-normal about these means."""
    factors = np.random.default_rng(seed).lognormal(-(spread**2) / 2, spread, (count, 2))
    lengths = np.maximum(1, np.rint(factors * (prompt_tokens, output_tokens)).astype(np.int64))
    return [TraceRequest(0, prompt, output, serial) for serial, (prompt, output) in enumerate(lengths.tolist())]


def documents(ids: Ints, blocks: int, question_tokens: int = 600, output_tokens: int = 100) -> list[TraceRequest]:
    """A request about each of these documents, a second apart. A document is this many blocks of 512 tokens."""
    return [
        TraceRequest(
            at, 512 * blocks + question_tokens, output_tokens, at, TraceBlocks(0, 512, start, np.array([blocks]))
        )
        for at, start in enumerate(ids[:, None] * blocks)
    ]


def conversations(count: int, turns: int, seed: int = 0) -> list[TraceRequest]:
    """Conversations that grow by one to three blocks of 512 tokens a turn. Half of them are under way at a time."""
    random = np.random.default_rng(seed)
    blocks = random.integers(1, 4, (count, turns)).cumsum(axis=1)
    outputs = random.integers(50, 150, (count, turns))
    times = random.random((count, 1)) * turns + random.uniform(0.7, 1.3, (count, turns)).cumsum(axis=1)
    requests = []
    for serial, (which, turn) in enumerate(zip(*np.divmod(times.argsort(axis=None), turns), strict=True)):
        prefix = TraceBlocks(int(which), 512, np.zeros(1, np.int64), blocks[which, turn : turn + 1])
        lengths = 512 * int(blocks[which, turn]) + 100, int(outputs[which, turn])
        requests.append(TraceRequest(float(times[which, turn]), *lengths, serial, prefix))
    return requests


def with_system_prompt(requests: Sequence[TraceRequest], blocks: int) -> list[TraceRequest]:
    """These `documents` or `conversations`, all after the same prefix of this many blocks of 512 tokens."""
    longer = []
    for request in requests:
        scope, _, starts, lengths = request.prefix
        prefix = TraceBlocks(0, 512, np.append(-blocks, starts + (scope << 32)), np.append(blocks, lengths))
        longer.append(replace(request, prompt_tokens=512 * blocks + request.prompt_tokens, prefix=prefix))
    return longer


def agent_turns(
    count: int, turns: int, prompt_tokens: int, output_tokens: int, max_think_s: float, spread: float = 0, seed: int = 0
) -> list[TraceRequest]:
    """Conversations whose prompts grow evenly from half of `prompt_tokens` to all of it, with uniform think times."""
    thinks_s = np.random.default_rng([seed, 1]).uniform(0, max_think_s, (count, turns))
    requests: list[TraceRequest] = []
    for which, last in enumerate(synthetic(count, prompt_tokens, output_tokens, spread, seed)):
        # Every turn has its conversation's serial, and so a prefix of the same tokens.
        lengths = np.linspace(last.prompt_tokens, last.prompt_tokens / 2, turns)[::-1]
        requests += (
            replace(last, prompt_tokens=math.ceil(length), conversation=which, think_s=think_s)
            for length, think_s in zip(lengths.tolist(), thinks_s[which].tolist(), strict=True)
        )
    return requests


def byte_steps(footprint: Footprint, prompt_tokens: int, output_tokens: int) -> float:
    """Return the bytes that a request holds, summed over its decode steps, with no sharing and no partial pages."""

    def token_steps(most: int) -> float:
        growing = min(max(most - prompt_tokens, 0), output_tokens)
        return growing * (prompt_tokens + (growing - 1) / 2) + (output_tokens - growing) * most

    layout = footprint.layout
    total = 0.0
    for group, size in zip(layout.groups, layout.page_bytes, strict=True):
        seen = prompt_tokens + output_tokens
        if group.window:  # on average a chunk is half full
            seen = (group.window // 2 if group.kind == "chunked" else group.window) + group.sinks
        total += size * output_tokens if group.state else token_steps(seen) * size / layout.block_size
    return total

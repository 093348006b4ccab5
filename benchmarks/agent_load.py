"""Made-up coding agents in a closed loop, for a real service.

They have the shape of WEKA's first 48 conversations, as in agents.py, with a 64th of the tokens and of the seconds.
"""

import asyncio
import time
from typing import NamedTuple

import numpy as np

SCALE = 64
CONTEXT_TOKENS, SYSTEM_TOKENS = 131_072 // SCALE, 12_288 // SCALE
FEWEST_TURNS, MAX_THINK_S = 5, 60 / SCALE
# Log-normal: the mean before scaling, and the logarithm's standard deviation.
TASK_TOKENS, TOOL_TOKENS, ANSWER_TOKENS, THINK_S = (36_000, 1.2), (2400, 1.5), (460, 0.9), (22, 1.0)


class Turn(NamedTuple):
    think_s: float
    added: list[int]  # to the last prompt and its answer
    answer_tokens: int


class Run(NamedTuple):
    seconds: float
    first_tokens_s: list[float]


def conversations(count, turns, tokens, seed=0):
    """Each ends after so many turns, or when its context is full. Its prompts are drawn from `tokens`."""
    random = np.random.default_rng(seed)

    def draw(mean, spread):
        return mean / SCALE * random.lognormal(-(spread**2) / 2, spread)

    def text(length):
        return [tokens[int(place * len(tokens))] for place in random.random(round(length))]

    system, found = text(SYSTEM_TOKENS), []
    while len(found) < count:
        added = [system + text(draw(*TASK_TOKENS)), *(text(1 + draw(*TOOL_TOKENS)) for _ in range(turns - 1))]
        whole = [Turn(min(MAX_THINK_S, draw(*THINK_S)), one, max(1, round(draw(*ANSWER_TOKENS)))) for one in added]
        fitting = np.count_nonzero(np.cumsum([len(one.added) + one.answer_tokens for one in whole]) <= CONTEXT_TOKENS)
        if fitting >= FEWEST_TURNS:
            found.append(whole[:fitting])
    return found


def prompt_tokens(workload):
    """Returns how many are sent, and how many of them even an endless cache would have to compute."""
    sent = least = 0
    for turns in workload:
        ends = np.cumsum([len(turn.added) + turn.answer_tokens for turn in turns])
        sent += int(ends.sum()) - sum(turn.answer_tokens for turn in turns)
        least += sum(len(turn.added) for turn in turns) - SYSTEM_TOKENS
    return sent, least + SYSTEM_TOKENS


async def run_agents(workload, agents, stream):
    """Each agent takes the next conversation when its own ends. `stream(prompt, count)` yields lists of new tokens."""
    waiting, first_tokens_s = iter(workload), []

    async def agent():
        for turns in waiting:
            context = []
            for turn in turns:
                await asyncio.sleep(turn.think_s)
                prompt, sent_s = context + turn.added, time.perf_counter()
                parts = [(time.perf_counter(), tokens) async for tokens in stream(prompt, turn.answer_tokens)]
                first_tokens_s.append(parts[0][0] - sent_s)
                context = prompt + [token for _, tokens in parts for token in tokens]
                assert len(context) == len(prompt) + turn.answer_tokens, parts

    start_s = time.perf_counter()
    await asyncio.gather(*(agent() for _ in range(agents)))
    return Run(time.perf_counter() - start_s, first_tokens_s)

"""One side of the bookkeeping benchmark, in a process of its own: the same prompts and the same clock for all.

A side gives subjects. Those for requests take a prompt, see it through, and return the tokens that were cached. Those
for decode steps take nothing, run one step, and return the nanoseconds of it that were not the engine's.
"""

import gc
import json
import os
import sys
from time import thread_time_ns

import numpy as np

VOCAB = 128_000
STOP_TOKEN, SAMPLED_TOKEN = 2, 7
MAX_SEQ_LEN = 16_384
MAX_NEW_TOKENS = 2000


def prompts(seed, count, tokens):
    """With one token more, which is always run, for its logits."""
    return np.random.default_rng(seed).integers(VOCAB, size=(count, tokens + 1)).tolist()


def requests(subject, seed, count, tokens):
    """The mean µs of a miss and of a hit, over `count` new prompts."""
    batch, means = prompts(seed, count, tokens), []
    for expected in (0, tokens):
        mean_us, hits = _timed(subject, batch)
        means.append(mean_us)
        if hits != [expected] * count:
            raise RuntimeError(f"each request should have hit {expected} tokens, and they hit {hits}")
    return means


def arrivals(subject, seed, count, tokens):
    """The mean µs for each of `count` new prompts, whatever they hit."""
    return [_timed(subject, prompts(seed, count, tokens))[0]]


def fill(subject, pool_tokens, tokens):
    """So that every later miss evicts."""
    for seed in range(pool_tokens // tokens + 8):
        subject(prompts((seed, 1), 1, tokens)[0])


def steps(subject, count):
    return [sum(subject() for _ in range(count)) / count / 1e3]


def _timed(subject, batch):
    start = thread_time_ns()
    results = [subject(prompt) for prompt in batch]
    return (thread_time_ns() - start) / len(batch) / 1e3, results


def obey(**makers):
    """Answer each line of standard input, which names a maker or a measurement and gives its arguments."""
    answers, subjects = os.fdopen(os.dup(1), "w"), {}
    os.dup2(2, 1)  # the peers log to standard output
    for line in sys.stdin:
        verb, name, *arguments = json.loads(line)
        if verb == "make":
            gc.unfreeze()
            subjects[name], answer = makers[arguments[0]](*arguments[1:]), None
        else:
            measure = {"fill": fill, "requests": requests, "arrivals": arrivals, "steps": steps}[verb]
            answer = measure(subjects[name], *arguments)
        if answer is None:
            gc.collect()
            gc.freeze()  # as vLLM and SGLang do after start-up
        print(json.dumps(answer), file=answers, flush=True)

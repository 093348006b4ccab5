"""What the next turn of a long conversation costs the gateway, beside tokenizing the whole of it.

    python benchmarks/tokenizing.py [--model NAME]

The text is this repository's. "Whole" is the tokenizer's quickest call on the finished prompt. The gateway's times also
include parsing the body and applying the chat template. All are CPU times, except the first turn's wait. That is
shorter on idle cores, since the gateway tokenizes a new text on all of them. Each turn's tokens are checked.
"""

import argparse
import statistics
import time
from pathlib import Path

import orjson
from peers.vllm_server import SMOLLM2
from tables import arguments_for, print_table

from kvtide_service.commands.imports import hide_torch
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.request import CHAT, COMPLETIONS

ROOT = Path(__file__).parents[1]
FULL = {"tokens": 100_000, "turns": 9}
TOY = {"tokens": 4000, "turns": 2}
SHAPES = [(CHAT, 2000), (CHAT, 500), (CHAT, 100), (COMPLETIONS, 500)]  # with the tokens in a message


def timed(function, *arguments):
    """Return its result, its CPU time and its elapsed time."""
    cpu_s, clock_s = time.process_time(), time.perf_counter()
    return function(*arguments), time.process_time() - cpu_s, time.perf_counter() - clock_s


def turn(prompts, tokenizer, path, texts, owner):
    """Return the number of tokens, and the CPU seconds of the whole and of the gateway, and the gateway's wait."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    chat = path == CHAT
    prompt = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) if chat else "".join(texts)
    )
    data = orjson.dumps({"messages": messages} if chat else {"prompt": prompt})
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    whole, whole_s, _ = timed(lambda: encode([prompt], add_special_tokens=not chat)[0].ids)
    (tokens,), gateway_s, wait_s = timed(lambda: prompts.tokenize(path, orjson.loads(data), owner))
    assert tokens.tolist() == whole
    return len(whole), whole_s, gateway_s, wait_s


def rows(arguments):
    hide_torch()
    from transformers import AutoTokenizer

    prompts, tokenizer = Prompts(arguments.model, 1 << 24), AutoTokenizer.from_pretrained(arguments.model)
    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("service/**/*.py")])
    text = "".join(file.read_text() for file in files)
    chars_per_token = 50_000 / len(prompts.tokenizer.encode(text[:50_000]))
    yield (
        "path",
        "messages",
        "tokens",
        "whole, ms",
        "first turn, ms",
        "its wait, ms",
        "next turn, ms",
        "next turn / whole",
    )
    for shape in SHAPES:
        path, size = shape[0], int(shape[1] * chars_per_token)
        texts = [text[start : start + size] for start in range(0, len(text), size)]
        first = arguments.tokens // shape[1] | 1  # it ends with the user's
        counts = range(first, first + 2 * arguments.turns + 1, 2)
        turns = (turn(prompts, tokenizer, path, texts[:count], shape) for count in counts)
        (tokens, _, first_s, wait_s), *later = turns
        whole_s, next_s = (statistics.median(times[column] for times in later) for column in (1, 2))
        times_ms = (f"{seconds * 1e3:.1f}" for seconds in (whole_s, first_s, wait_s, next_s))
        yield path, first, f"{tokens:,}", *times_ms, f"{next_s / whole_s:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2, help="for its tokenizer and its chat template")
    print_table("turns", rows(arguments_for(parser, {"turns": rows}, FULL, TOY)))

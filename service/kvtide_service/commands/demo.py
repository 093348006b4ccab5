"""`kvtide demo`: chats on pools that are too small for them, checked against the engine without kvtide."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.padding import Padding
from rich.text import Text

from kvtide.errors import InputError, first_line
from kvtide_service.client.aio import AsyncClient
from kvtide_service.client.results import Result
from kvtide_service.commands.serve import with_service
from kvtide_service.commands.show import hits, out, plain, print_facts, print_json, progress
from kvtide_service.coordinator.server import Service
from kvtide_service.settings.config import Settings

log = logging.getLogger(__name__)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 32
POOL_TOKENS = 224  # room to start four first turns or two second ones, but not to finish them
SETTINGS = {"ranks": 2, "dtype": "fp32", "device_tokens": POOL_TOKENS, "block_size": 16, "listen": "127.0.0.1:0"}
VLLM_LIMITS = {"max_seq_len": 512, "max_batch_size": 8, "max_prefill_tokens": 512}  # its start-up grows with these
REFERENCES = {"transformers": "transformers without kvtide", "vllm": "vLLM without kvtide"}
SYSTEM = (
    "You are the guide at a small science museum. Visitors of all ages come to your desk with questions. "
    "Answer each one clearly and kindly, in plain words and in full sentences, and stay on the subject."
)
CONVERSATIONS = [
    ("Why does the sea have tides?", "Does the Sun play a part too?"),
    ("How do bees make honey?", "Why do they make so much of it?"),
    ("What is a volcano?", "Why do some of them explode?"),
    ("Why is the sky blue?", "Then why is a sunset red?"),
    ("How does a battery work?", "Why does it run out?"),
    ("What makes a rainbow?", "Why is it curved?"),
    ("How do birds fly?", "Why can some not fly?"),
    ("What do plants need to grow?", "What happens to them in winter?"),
]


@dataclass
class Turn:
    question: str
    prompt: list[int]
    result: Result
    first_token_s: float


def demo(engine: str, vllm_args: str, *, as_json: bool) -> bool:
    """Run the demo. Returns whether every token was the one that the engine gives without kvtide."""
    settings = _settings(engine, vllm_args)
    log.info("loading %s, which is downloaded on the first run", MODEL)
    tokenizer, model = _load()
    total = sum(map(len, CONVERSATIONS)) + 2
    with progress() as bar:
        talking = bar.add_task("running the chats", total=total)
        held = with_service(settings, partial(_converse, tokenizer, partial(bar.advance, talking)))
        if held is None:
            return False
        turns, cold, warm = held
        log.info("comparing with %s", REFERENCES[engine])
        reference = _vllm_reference(settings) if engine == "vllm" else partial(_reference, model)
        references = {tuple(turn.prompt): turn.result.tokens for turn in [*turns, cold]}
        for prompt in bar.track(references, description=f"checking with {engine}"):
            references[prompt] = reference(list(prompt))
    everything = [*turns, cold, warm]
    summary: dict[str, Any] = {
        "identical": all(turn.result.tokens == references[tuple(turn.prompt)] for turn in everything),
        "requests": len(everything),
        "tokens": sum(len(turn.result.tokens) for turn in everything),
        "suspensions": sum(turn.result.suspensions for turn in everything),
        "cached_tokens": {
            tier: sum(getattr(turn.result.cached, tier) for turn in everything) for tier in ("device", "host")
        },
        "first_token_ms": {"cold": round(1e3 * cold.first_token_s), "warm": round(1e3 * warm.first_token_s)},
    }
    if as_json:
        print_json(summary)
    else:
        _show(tokenizer, turns, summary, len(cold.prompt), REFERENCES[engine])
    return bool(summary["identical"])


def _settings(engine: str, vllm_args: str) -> Settings:
    """Give every setting a value, so that no KVTIDE_* variable changes the demo."""
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    limits = VLLM_LIMITS if engine == "vllm" else {}
    return Settings.load(defaults | SETTINGS | limits | {"model": MODEL, "engine": engine, "vllm_args": vllm_args})


def _load() -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging as chatter

    chatter.set_verbosity_error()  # type: ignore[no-untyped-call]
    chatter.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        raise InputError(f"cannot download {MODEL}: {first_line(error)}.") from None


async def _converse(tokenizer: Any, advance: Callable[[], None], service: Service) -> tuple[list[Turn], Turn, Turn]:
    async def ask(question: str, prompt: list[int], salt: str | None = None) -> Turn:
        start = time.perf_counter()
        first_s = 0.0
        async for event in client.stream(prompt, ANSWER_TOKENS, salt=salt):
            first_s = first_s or time.perf_counter() - start
            result = event.result
        assert result
        advance()
        return Turn(question, prompt, result, first_s)

    async def speak(messages: list[dict[str, str]], question: str) -> Turn:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        turn = await ask(question, prompt)
        answer = tokenizer.decode(turn.result.tokens, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        return turn

    # The KVTIDE_* variables for a token and TLS are meant for another service.
    async with AsyncClient(service.address, token=None, tls_ca=None, tls_cert=None, tls_key=None) as client:
        chats = [[{"role": "system", "content": SYSTEM}] for _ in CONVERSATIONS]
        rounds = [await asyncio.gather(*map(speak, chats, questions)) for questions in zip(*CONVERSATIONS, strict=True)]
        turns = [turn for conversation in zip(*rounds, strict=True) for turn in conversation]
        # One prompt twice on the idle service. A new salt hides the cache from the first.
        cold, warm = [await ask(turns[-1].question, turns[-1].prompt, "timing") for _ in range(2)]
    return turns, cold, warm


def _reference(model: Any, prompt: list[int]) -> list[int]:
    import torch

    ids = torch.tensor([prompt])
    tokens: list[int] = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=ANSWER_TOKENS, do_sample=False
    )[0].tolist()
    return tokens[len(prompt) :]


def _vllm_reference(settings: Settings) -> Callable[[list[int]], list[int]]:
    from kvtide_service.vllm_engine.reference import plain_vllm

    return plain_vllm(settings, ANSWER_TOKENS)


def _show(tokenizer: Any, turns: list[Turn], summary: dict[str, Any], prompt_tokens: int, reference: str) -> None:
    for turn in turns:
        result = turn.result
        cached = turn.result.cached
        hit = f"rank {result.rank}, {cached.total} of {len(turn.prompt)} prompt tokens cached"
        suspended = ", suspended" if result.suspensions else ""
        out.print(Text.assemble((turn.question, "bold"), (f"  ({hit}{suspended})", "dim")))
        answer = plain(tokenizer.decode(result.tokens, skip_special_tokens=True))
        out.print(Padding(answer + "..." * (result.finish_reason == "length"), (0, 0, 0, 2), expand=False))
    out.print()
    first = summary["first_token_ms"]
    verdict = "identical to" if summary["identical"] else "DIFFERENT from"
    facts = {
        "requests": f"{summary['requests']}, on 2 ranks whose KV caches hold only {POOL_TOKENS} tokens each",
        "cache hits": hits(summary["cached_tokens"]),
        "suspensions": f"{summary['suspensions']} times, a request waited while its rank was full",
        "first token": f"{first['cold']} ms on a miss, {first['warm']} ms on a hit ({prompt_tokens}-token prompt)",
        "output": f"{summary['tokens']:,} tokens, {verdict} {reference}",
    }
    print_facts(facts)

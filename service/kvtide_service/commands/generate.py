"""kvtide generate"""

import sys
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from kvtide.errors import InputError
from kvtide_service.client.requests import Options
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import printable

DEFAULT_NEW_TOKENS = 256


def generate(
    client: Client,
    text: str,
    tokenizer_name: str | None,
    max_new_tokens: int | None,
    *,
    raw: bool,
    **options: Unpack[Options],
) -> None:
    service = client.describe()  # first, since importing transformers takes seconds
    from transformers import TextStreamer

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text, keep="\n\t"), end="\n" * stream_end, flush=True)

    tokenizer = _load_tokenizer(tokenizer_name or service.model)
    text = sys.stdin.read() if text == "-" else text
    if raw or not tokenizer.chat_template:
        tokens = tokenizer.encode(text)
    else:
        turns = [{"role": "user", "content": text}]
        tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    if max_new_tokens is None:
        max_new_tokens = max(1, min(DEFAULT_NEW_TOKENS, service.max_seq_len - len(tokens)))
    printer: Any = Printer(tokenizer, skip_special_tokens=True)
    for event in client.stream(tokens, max_new_tokens, **options):
        printer.put(np.array(event.tokens, np.int64))
        if result := event.result:
            printer.end()
            print(
                f"{len(result.tokens):,} tokens on rank {result.rank}, ended by {result.finish_reason}; "
                f"{result.cached.total:,} of the prompt's {len(tokens):,} were cached",
                file=sys.stderr,
            )


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    if Path(name).is_file():  # --model may name a config.json
        name = str(Path(name).parent)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)  # the name may be the service's choice
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot load a tokenizer from {name}. Name one with --tokenizer. {cause}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with only a config
        raise InputError(f"{name} has no tokenizer's files. Name a tokenizer with --tokenizer.")
    return tokenizer

"""`kvtide generate`: one prompt, from the command line."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtide.errors import InputError, first_line
from kvtide_service.client.requests import Options
from kvtide_service.client.results import Event
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import printable

DEFAULT_NEW_TOKENS = 256
LEAST_LOGPROB = -9999.0  # JSON has no -inf


def generate(
    client: Client,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    model: Annotated[str | None, typer.Option(help="The model's name, if the service has several.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to generate. The default is 256, or as many as fit.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="The sampling temperature. 0 is greedy.")] = 0,
    seed: Annotated[int | None, typer.Option(help="The random seed for sampling.")] = None,
    logprobs: Annotated[
        int | None,
        typer.Option(help="Print a line of JSON for each token, with its logprob and this many top tokens (0 to 20)."),
    ] = None,
    session: Annotated[
        str | None, typer.Option(help="The id of the conversation that this request belongs to.")
    ] = None,
    ends_session: Annotated[
        bool, typer.Option("--ends-session", help="This is the conversation's last request.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    tokenizer_name: Annotated[
        str | None, typer.Option("--tokenizer", help="A tokenizer's name or folder. The default is that of the model.")
    ] = None,
) -> None:
    """Send a prompt to a running service, and stream the answer."""
    service = client.describe(model=model)  # first, since importing transformers takes seconds
    import numpy as np
    from transformers import TextStreamer

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text, keep="\n\t"), end="\n" * stream_end, flush=True)

    tokenizer = _load_tokenizer(tokenizer_name or service.model)
    text = sys.stdin.read() if prompt == "-" else prompt
    if raw or not tokenizer.chat_template:
        tokens = tokenizer.encode(text)
    else:
        turns = [{"role": "user", "content": text}]
        tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    if max_new_tokens is None:
        max_new_tokens = max(1, min(DEFAULT_NEW_TOKENS, service.max_seq_len - len(tokens)))
    printer: Any = Printer(tokenizer, skip_special_tokens=True)
    options = Options(temperature=temperature, seed=seed, logprobs=logprobs, session=session, ends_session=ends_session)
    options["model"] = model
    for event in client.stream(tokens, max_new_tokens, **options):
        if logprobs is None:
            printer.put(np.array(event.tokens, np.int64))
            if event.result:
                printer.end()
        else:
            _print_logprobs(event, tokenizer)
        if result := event.result:
            print(
                f"{len(result.tokens):,} tokens on rank {result.rank}, finish reason {result.finish_reason}; "
                f"{result.cached.total:,} of the prompt's {len(tokens):,} tokens were cached",
                file=sys.stderr,
            )
            if found := result.prefix_break:
                print(
                    f"the prompt differs from a recent one {'at' if found.exact else 'near'} token {found.token:,}, "
                    f"which cost {found.lost_tokens:,} cached tokens",
                    file=sys.stderr,
                )


def _print_logprobs(event: Event, tokenizer: Any) -> None:
    def entry(token: int, logprob: float) -> dict[str, object]:
        return {"id": token, "text": tokenizer.decode([token]), "logprob": max(logprob, LEAST_LOGPROB)}

    for token, logprob, top in zip(event.tokens, event.logprobs or (), event.top_logprobs or (), strict=True):
        print(json.dumps(entry(token, logprob) | {"top": [entry(*pair) for pair in top.items()]}), flush=True)


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    if Path(name).is_file():  # --model may name a config.json
        name = str(Path(name).parent)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)  # the name may be the service's choice
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load a tokenizer from {name}: {first_line(error)}. Set --tokenizer.") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with only a config
        raise InputError(f"{name} has no tokenizer's files. Name a tokenizer with --tokenizer.")
    return tokenizer

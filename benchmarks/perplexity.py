"""What each KV format costs in accuracy, measured through the transformers engine. Prints a Markdown table.

By default it runs four passages of 1,024 tokens, in a few minutes on one core. Attention reads every key and value back
from the pool, a token's own included. The text is Python's language reference, from `pydoc_data`, and changes with
Python's version, so its digest is printed: that of 3.11.7 is 964dca30.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from kvtide.core.batch import Batch, Sampling
from kvtide.core.pages.arrays import Tokens
from kvtide.engines.hf import TransformersEngine, load_model
from kvtide.layout.resolve import resolve_layout
from kvtide.memory.pool import Pool
from kvtide.ops.formats import FORMATS

# Prose from the language reference, which comes with every Python.
TOPICS = ("objects", "naming", "exceptions", "customization", "types", "compound", "specialnames")


def log_probabilities(engine: TransformersEngine, passage: Tokens) -> Tensor:
    """[tokens - 1, vocab] after each token but the last. Every key and value is read back from the pool."""
    layout = engine.kv.layout
    blocks = len(passage) // layout.block_size + 1
    sizes = np.repeat(layout.page_bytes, blocks)
    batch = Batch(
        rows=np.array([0]),
        starts=np.array([0]),
        counts=np.array([len(passage) - 1]),
        samples=np.array([False]),
        drafts=np.array([0]),
        layout=layout,
        history=passage[None],
        sampling=[Sampling()],
        tables=np.arange(len(sizes)).reshape(-1, 1, blocks),
        offsets=-(-np.arange(len(sizes)) * 2 * sizes.max() // sizes) * sizes,
    )
    return engine.logits(batch).float().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--context", type=int, default=1024, help="tokens in each passage")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokens = np.array(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids, np.uint32)
    if args.passages < 1 or args.context < 2 or args.passages * args.context > len(tokens):
        parser.error(f"ask for at least one passage of two tokens, and at most the text's {len(tokens):,} tokens")
    passages = tokens[: args.passages * args.context].reshape(args.passages, -1)

    model = load_model(args.model, "fp32", args.device)
    engines = {}
    for name in FORMATS:
        layout = resolve_layout(model.config, kv_dtype=name, max_seq_len=args.context)
        pages = len(layout.groups) * (args.context // layout.block_size + 1)
        engines[name] = TransformersEngine(model, Pool(layout, 2 * pages * max(layout.page_bytes), args.device))

    scores: dict[str, list[Tensor]] = {name: [] for name in engines}
    for passage in passages:
        following = torch.as_tensor(passage[1:, None].astype(np.int64), device=args.device)
        exact = log_probabilities(engines["fp32"], passage)
        for name, engine in engines.items():
            got = exact if name == "fp32" else log_probabilities(engine, passage)
            divergence = (exact.exp() * (exact - got)).sum(-1)
            same = got.argmax(-1) == exact.argmax(-1)
            scores[name].append(torch.stack((-got.gather(1, following)[:, 0], divergence, same)).mean(1))

    print(
        f"{args.model}, {args.passages} x {args.context} tokens, text {hashlib.sha256(passages.data).hexdigest()[:8]}\n"
    )
    print("| format | bytes per token | perplexity | KL from fp32, nats | same top token |\n|---|---|---|---|---|")
    for name, engine in engines.items():
        loss, divergence, same = torch.stack(scores[name]).mean(0)
        size = engine.kv.layout.bytes_per_token
        print(f"| {name} | {size:,} | {loss.exp():.3f} | {divergence:.5f} | {same:.1%} |")


if __name__ == "__main__":
    main()

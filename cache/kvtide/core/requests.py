"""Making a request, judging whether it can ever fit, and carrying it on from its tokens alone."""

import numpy as np

from kvtide.core.arrays import Tokens
from kvtide.core.footprint import UNBOUNDED
from kvtide.core.keys import Key, chain
from kvtide.core.messages import Request
from kvtide.core.shifts import shift_range
from kvtide.layout.groups import Layout


def new_request(
    handle: int, prompt: Tokens, max_new_tokens: int, root: Key, block_size: int, *, reuse: bool
) -> Request:
    """The one place where a prompt is hashed."""
    keys = chain(root, prompt, block_size) if reuse else []
    return Request(handle, prompt, max_new_tokens, root, keys, UNBOUNDED if reuse else 0)


def check_fits(request: Request, layout: Layout, rank: int, max_tokens: int) -> str | None:
    """Why the request can never run on this rank, if so."""
    tokens = request.peak_tokens(layout)
    asked = f"{tokens:,} tokens ({len(request.tokens):,} of prompt)"
    if tokens > layout.max_seq_len or (
        request.keep is not None and len(request.tokens) >= layout.max_seq_len + bool(request.generated)
    ):
        return (
            f"{asked} do not fit the context of {layout.max_seq_len:,}. "
            "Shorten the prompt, lower max_new_tokens or raise --max-seq-len."
        )
    if tokens > max_tokens:
        return (
            f"rank {rank} cannot fit {asked}: its pool holds {max_tokens:,}. "
            "Lower max_new_tokens or raise --device-tokens."
        )
    return None


def carried_on(request: Request, generated: Tokens, layout: Layout) -> Request:
    """The request after all these tokens, of which it may have some already. Its KV is whatever a look-up finds."""
    new = generated[request.generated :]
    tokens, keys = np.concatenate([request.tokens, new]), request.keys
    if request.keep is not None and len(tokens) > layout.max_seq_len:
        start, end = shift_range(layout, request.keep)
        dropped = -(-(len(tokens) - layout.max_seq_len) // (end - start)) * (end - start)
        tokens, keys = np.delete(tokens, slice(start, start + dropped)), keys[: start // layout.block_size]
        private_from = min(request.private_from, start // layout.block_size)
        request = request._replace(discarded=request.discarded + dropped, private_from=private_from)
    public = tokens[len(keys) * layout.block_size : request.private_from * layout.block_size]
    keys = keys + chain(keys[-1] if keys else request.root, public, layout.block_size)
    return request._replace(
        tokens=tokens, keys=keys, left=request.left - len(new), generated=len(generated), computed=0
    )

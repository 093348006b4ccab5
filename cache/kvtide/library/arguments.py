"""Checking what a caller gives a `KVCache`, and turning it into the core's types."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kvtide.core.pages.arrays import NO_INTS, Ints, Tokens
from kvtide.errors import InputError
from kvtide.layout.groups import KVDtype, Layout
from kvtide.layout.resolve import load_config, model_dtype, resolve_layout
from kvtide.ops.rope import Rope

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class Model(NamedTuple):
    layout: Layout
    rope: Rope | None
    no_rope: str = ""  # the error that `shift` raises if there is no rope


def resolve_model(
    model: str | os.PathLike[str] | PretrainedConfig | Layout,
    block_size: int | None,
    kv_dtype: KVDtype | None,
    max_seq_len: int | None,
    rope: Rope | None,
) -> Model:
    if isinstance(model, Layout):
        if (block_size, kv_dtype, max_seq_len) != (None, None, None):
            raise InputError("a layout has its own block_size, kv_dtype and max_seq_len. Leave them out.")
        no_rope = "cannot shift the keys of a bare layout. Give the cache a rope, or the model's config."
        return Model(model, rope, no_rope)
    if kv_dtype not in (None, *get_args(KVDtype)):
        raise InputError(f"kv_dtype is {kv_dtype!r}. Use one of {', '.join(get_args(KVDtype))}.")
    config = load_config(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    size = 32 if block_size is None else block_size
    kv_dtype = kv_dtype or model_dtype(config, "auto")
    layout = resolve_layout(config, block_size=size, kv_dtype=kv_dtype, max_seq_len=max_seq_len)
    try:
        return Model(layout, rope or Rope.from_config(config))
    except InputError as error:
        return Model(layout, None, str(error))


def check_at_least(least: int, **settings: int | None) -> None:
    for name, value in settings.items():
        if value is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise InputError(f"{name} is {value!r}. Make it a whole number, at least {least}.")


def check_length(tokens: int, layout: Layout) -> None:
    if tokens > layout.max_seq_len:
        raise InputError(
            f"{tokens:,} tokens do not fit the context of {layout.max_seq_len:,}. "
            "Shorten or shift the sequence, or raise max_seq_len."
        )


def packed_tokens(lists: Iterable[ArrayLike], layout: Layout) -> tuple[Tokens, Ints]:
    """Return the lists concatenated, and the length of each."""
    arrays = [np.asarray(given.cpu() if isinstance(given, Tensor) else given) for given in lists]
    for some in arrays:
        if some.ndim != 1 or (len(some) and some.dtype.kind not in "iu"):
            raise InputError(f"got tokens of {some.dtype} {list(some.shape)}. Give a flat list of token ids.")
    tokens = np.concatenate([NO_INTS, *arrays], dtype=np.int64, casting="unsafe")
    if len(wrong := tokens[(tokens < 0) | (tokens >= layout.vocab_size)]):
        raise InputError(f"token {wrong[0]} is not in a vocabulary of {layout.vocab_size:,}. Check the ids.")
    return tokens.astype(np.uint32), np.fromiter(map(len, arrays), np.int64, len(arrays))


def accepted_counts(accepted: ArrayLike, counts: Ints) -> Ints:
    kept = np.asarray(accepted)
    if kept.shape != counts.shape or kept.dtype.kind not in "iu" or ((kept < 0) | (kept > counts)).any():
        raise InputError(
            f"cannot accept {_brief(kept)} of {_brief(counts)} new tokens. "
            "Give one count for each sequence, from 0 to what it ran."
        )
    return kept.astype(np.int64)


def _brief(counts: Ints) -> str:
    return np.array2string(counts.ravel(), 200, separator=", ", threshold=8)

"""Content-defined fingerprints of a prompt. Unlike keys, they survive a change or a shift of what comes before them."""

from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.core.pages.keys import Key, digest

WINDOW = 16  # the tokens that one fingerprint covers
SPACING = 32  # the mean distance between two fingerprints, in tokens

_FIRST, _SECOND = np.uint32(0x9E3779B1), np.uint32(0x85EBCA77)  # odd multipliers, for a hash of two tokens
_THRESHOLD = np.uint32((1 << 32) // SPACING)
_WEIGHTS = np.frombuffer(digest(b"low") + digest(b"high"), np.uint64) | np.uint64(1)  # one for every two tokens
_WINDOW_DTYPE = np.dtype((np.void, 4 * WINDOW))


class Fingerprints(NamedTuple):
    positions: Ints  # where each one's window starts, in rising order
    values: list[int]


def fingerprints(tokens: Tokens, start: int, end: int, root: Key) -> Fingerprints:
    """Return the fingerprints of the windows within `tokens[start:end]`, which must hold one. They depend on `root`.

    A window is chosen by its first two tokens, so the same text gives the same fingerprints wherever it stands.
    """
    windows = end - start - WINDOW + 1
    pairs = tokens[start : start + windows] * _FIRST
    pairs += tokens[start + 1 : start + 1 + windows] * _SECOND
    chosen = (pairs < _THRESHOLD).nonzero()[0]
    positions = start + chosen[-(1 + 4 * windows // SPACING) :]  # in a run of one token, every window may be chosen
    every_window = np.ndarray(end - WINDOW + 1, _WINDOW_DTYPE, tokens.data, strides=tokens.strides)
    values = every_window[positions].view(np.uint64).reshape(-1, len(_WEIGHTS)).dot(_WEIGHTS)
    return Fingerprints(positions, (values + int.from_bytes(root[:8])).tolist())


def common_length(one: Tokens, other: Tokens) -> int:
    """Return for how many tokens the two agree from their starts."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length

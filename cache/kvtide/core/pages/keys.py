"""Keys: a chained SHA-256 over everything that decides a block's bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens, as_blocks
from kvtide.layout.groups import Layout

Key = bytes

_EMPTY_HASH = sha256()  # to copy it is quicker than to make one


def digest(*fields: bytes) -> Key:
    """Hash the fields with their lengths, so that no two lists of fields run together."""
    hasher = _EMPTY_HASH.copy()
    for field in fields:
        hasher.update(len(field).to_bytes(8, "little") + field)
    return hasher.digest()


def model_key(layout: Layout, engine_identity: bytes) -> Key:
    """Hash what decides how tokens become KV. The engine's identity covers its weights, dtype and RoPE settings."""
    return digest(b"kvtide", engine_identity, repr((layout.groups, layout.block_size, layout.kv_dtype)).encode())


def root_key(model: Key, salt: str = "", adapter_digest: bytes = b"", media_digests: Sequence[bytes] = ()) -> Key:
    """Return the parent key of a sequence's first block."""
    return digest(model, salt.encode(), adapter_digest, *media_digests)


def private_key(parent: Key, tokens: Tokens, owner: int, discarded: int) -> Key:
    """Return a key that no prompt hashes to, for a block that is not full, was edited, or must not be reused."""
    return private_link(parent, [tokens.tobytes()], owner, discarded)[0]


def private_link(parent: Key, blocks: list[bytes], owner: int, discarded: int) -> list[Key]:
    """Return the private keys of consecutive blocks, from each block's bytes."""
    return link(parent, blocks, b"private %d %d " % (owner, discarded))


def block_key(parent: Key, block: bytes) -> Key:
    return sha256(parent + block).digest()


def chain(parent: Key, tokens: Tokens, block_size: int) -> list[Key]:
    """Return the keys of the full blocks in `tokens`, which start at a block's edge."""
    full = tokens[: len(tokens) - len(tokens) % block_size].ravel()
    return link(parent, as_blocks(full, block_size).tolist())


def link(parent: Key, blocks: list[bytes], preamble: bytes = b"") -> list[Key]:
    """Return the keys of consecutive blocks, from each block's bytes. It inlines `block_key`, for speed."""
    start = sha256(preamble) if preamble else _EMPTY_HASH
    keys = []
    for block in blocks:
        hasher = start.copy()
        hasher.update(parent + block)
        keys.append(parent := hasher.digest())
    return keys


def page_keys(block_keys: list[Key], group: int) -> list[Key]:
    """Return the keys of one group's pages. The first group uses the block's own, so most models pay nothing here."""
    if group == 0:
        return block_keys
    suffix = bytes([group])
    return [key + suffix for key in block_keys]


def group_of(page_key: Key) -> int:
    return page_key[32] if len(page_key) > 32 else 0


def groups_of(keys: list[Key]) -> Ints:
    return np.fromiter(map(group_of, keys), np.int64, len(keys))


def common_blocks(one: list[Key], other: list[Key]) -> int:
    """Return how many leading keys two prompts share. Keys are chained, so a binary search finds that."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[at] != other[at])

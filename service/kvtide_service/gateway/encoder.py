"""Text to token ids, without tokenizing again what an earlier turn of the conversation has sent.

A text is cut into pieces of about two thousand characters. The cuts are chosen from its start onwards, so the next turn
has the same pieces but the last. Each piece is tokenized behind the characters that precede it, and is cached:

    ... previous piece ...|... piece ...|
               |- context-|

A cut is used only if no token crosses it: the context must end in the tokens that the previous piece ends in, and must
keep them when the piece follows. That is enough for BPE, where a sequence of tokens is the encoding of its text
exactly when each pair of neighbours is. Other models break ties by all that came before, so their texts are not cut.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from tokenizers import Tokenizer
from tokenizers.models import BPE

PIECE_CHARS = 2048
CONTEXT_CHARS = 64  # and those of the longest added token, so that one which crosses a cut is seen whole
BATCH_PIECES = 64
CACHE_BYTES = 256 << 20
ENTRY_BYTES = 600  # of Python's objects around a cached piece

_WORD_END = re.compile(r"\w(?=[\s\N{IDEOGRAPHIC FULL STOP}])")

Tokens: TypeAlias = "array[int]"
_Key = tuple[Hashable, str, str]  # owner, context, text


class TooLong(Exception):
    """The text has more tokens than the limit. The rest of it has not been tokenized."""


class _Piece(NamedTuple):
    tokens: Tokens
    follows: Tokens  # the tokens that must precede it. Empty if a token crosses the cut.
    size_bytes: int

    def continues(self, tokens: Tokens) -> bool:
        return bool(self.follows) and tokens[-len(self.follows) :] == self.follows


class Encoder:
    """Gives the same tokens as `tokenizer.encode`. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, piece_chars: int = PIECE_CHARS, cache_bytes: int = CACHE_BYTES) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._can_cut = isinstance(tokenizer.model, BPE) and not tokenizer.model.dropout
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._phrases = [token for token in added if _WORD_END.search(token)]  # a cut could fall inside these
        self._context_chars = CONTEXT_CHARS + max(map(len, added), default=0)
        self._piece_chars = max(piece_chars, self._context_chars)
        self._longest_chars = max(map(len, tokenizer.get_vocab()))
        self._first, self._last = _special_tokens(tokenizer)
        self._cache: OrderedDict[_Key, _Piece] = OrderedDict()
        self._cache_bytes = cache_bytes
        self._lock = threading.Lock()
        self.used_bytes = 0

    def encode(self, text: str, owner: Hashable, add_special_tokens: bool = False, limit: int | None = None) -> Tokens:
        """Return the tokens of `text`, or raise TooLong once there are clearly more than `limit`.

        Only calls with an equal `owner` share cached pieces, so that speed tells nobody what another has sent.
        """
        if limit is not None and len(text) > limit * self._longest_chars:  # even if it cannot be cut
            raise TooLong
        cuts = self._cuts(text)
        for _ in range(2):  # a text whose cuts fail twice is tokenized whole, which bounds the work
            if not cuts:
                break
            tokens, failed = self._join(text, cuts, owner, limit)
            if not failed:
                return self._first + tokens + self._last if add_special_tokens else tokens
            cuts = [cut for cut in cuts if cut not in failed]
        return self._encode([text], add_special_tokens)[0]

    def _cuts(self, text: str) -> list[int]:
        cuts: list[int] = []
        position = 0
        while self._can_cut and (word_end := _WORD_END.search(text, position + self._piece_chars)):
            position = word_end.end()
            around = text[position - self._context_chars : position + self._context_chars]
            if not any(phrase in around for phrase in self._phrases):
                cuts.append(position)
        return cuts

    def _join(self, text: str, cuts: list[int], owner: Hashable, limit: int | None) -> tuple[Tokens, set[int]]:
        """Return the tokens of the pieces end to end, and the cuts that a token crosses."""
        tokens = array("I")
        failed = set()
        spans = pairwise([0, *cuts, len(text)])
        keys = [(owner, text[max(0, start - self._context_chars) : start], text[start:end]) for start, end in spans]
        for start, piece in zip([0, *cuts], self._pieces(keys, limit), strict=True):
            if start and not piece.continues(tokens):
                failed.add(start)
            tokens += piece.tokens
            if limit is not None and len(tokens) > 2 * limit:  # a failed cut can add tokens, but not that many
                raise TooLong
        return tokens, failed

    def _pieces(self, keys: list[_Key], limit: int | None) -> Iterator[_Piece]:
        """Yield each key's piece. New ones are tokenized in batches, which the tokenizer spreads over all cores.

        A batch has about `limit` characters at most, so that little is wasted on a text that turns out too long.
        """
        size = BATCH_PIECES if limit is None else min(BATCH_PIECES, 1 + limit // self._piece_chars)
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            pieces = self._cached(batch)
            if new := [key for key in dict.fromkeys(batch) if key not in pieces]:
                pieces |= self._tokenize(new)
            yield from map(pieces.__getitem__, batch)

    def _cached(self, keys: list[_Key]) -> dict[_Key, _Piece]:
        with self._lock:
            pieces = {key: piece for key in keys if (piece := self._cache.get(key))}
            for key in pieces:
                self._cache.move_to_end(key)
        return pieces

    def _tokenize(self, keys: list[_Key]) -> dict[_Key, _Piece]:
        encoded = self._encode([one for _, context, text in keys for one in (context, context + text)])
        pieces = {}
        for key, before, both in zip(keys, encoded[::2], encoded[1::2], strict=True):
            _, context, text = key
            # The context starts anywhere, so its first tokens are not those of the whole text.
            follows = before[len(before) // 2 :] if both[: len(before)] == before else array("I")
            size_bytes = ENTRY_BYTES + sum(map(sys.getsizeof, (context, text, both)))
            pieces[key] = _Piece(both[len(before) :], follows, size_bytes)
            self._store(key, pieces[key])
        return pieces

    def _store(self, key: _Key, piece: _Piece) -> None:
        with self._lock:
            if self._cache.setdefault(key, piece) is piece:
                self.used_bytes += piece.size_bytes
            while self.used_bytes > self._cache_bytes:
                self.used_bytes -= self._cache.popitem(last=False)[1].size_bytes

    def _encode(self, texts: list[str], add_special_tokens: bool = False) -> list[Tokens]:
        """Use the tokenizer's batch call even for one text, since only that releases the GIL."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [array("I", encoding.ids) for encoding in encodings]


def _special_tokens(tokenizer: Tokenizer) -> tuple[Tokens, Tokens]:
    """Return what the tokenizer puts before a text, and what it puts after."""
    encoding = tokenizer.encode(tokenizer.decode(list(range(min(1000, tokenizer.get_vocab_size())))))
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return array("I", encoding.ids[: own[0]]), array("I", encoding.ids[own[-1] + 1 :])

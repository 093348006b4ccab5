"""The bytes that each token stands for. A token may be a part of a character, which decoding it alone would lose."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback

# Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(byte for byte in range(0x100) if byte not in _VISIBLE)
}


class Vocabulary(dict[int, bytes]):
    """By token id, filled in on first use. An id that the tokenizer lacks has no bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._word = tokenizer.encode("a", add_special_tokens=False).ids
        self.special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}

    def text(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def __missing__(self, token: int) -> bytes:
        self[token] = self._bytes(token)
        return self[token]

    def _bytes(self, token: int) -> bytes:
        """Decode it behind a word, since some tokenizers drop the space at the start of a text."""
        word, both = (
            self._tokenizer.decode(ids, skip_special_tokens=False) for ids in (self._word, [*self._word, token])
        )
        text: str = both[len(word) :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = self._tokenizer.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTE_OF_CHARACTER.keys():
                return bytes(map(_BYTE_OF_CHARACTER.__getitem__, name))
        return text.encode()

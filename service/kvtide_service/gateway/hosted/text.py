"""An answer's text, as its tokens come."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class AnswerText:
    """Holds back an incomplete character, and text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.stopped = False  # by a stop string
        self.length = 0  # in characters, with those that are held back
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""

    def add(self, data: bytes, last: bool = False) -> str:
        """Take a token's bytes, and return the text that may be sent now. With `last`, nothing is held back."""
        new = self._decoder.decode(data, last)
        self.length += len(new)
        if not self._stops:
            return new
        text = self._held + new
        # The stop string that is complete first wins, so the text does not depend on how it is cut into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            end, start = min(found)
            return text[: end if self._keeps_stop else start]
        sendable = len(text) if last else self._possible_stop(text)
        self._held = text[sendable:]
        return text[:sendable]

    def _possible_stop(self, text: str) -> int:
        """Return where the longest end of the text starts that more tokens could make a stop string."""
        for start in range(len(text)):
            rest = text[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(text)

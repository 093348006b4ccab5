"""What an engine's settings may tell its connector."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from kvtide.errors import InputError

DEFAULT_SOCKET = "kvtide"
SOCKET_NAME = re.compile(r"[\w.-]{1,64}|/[\w./-]{0,98}[\w-]", re.ASCII)
A_SOCKET_NAME = "a name of up to 64 letters, digits and ._-, or a file's absolute path of up to 100"


class Options(NamedTuple):
    socket: str = DEFAULT_SOCKET
    address: str = ""  # where frontends call the engine
    weights: str = ""  # names their content, in place of a digest of their files
    wait_s: float = 1.0  # the longest that a request waits for an answer of the host tier
    trust_received: bool = False  # vLLM stores what another connector has loaded, as if it had computed that

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if unknown := given.keys() - cls._fields:
            raise InputError(f"kvtide's connector has no option {min(unknown)!r}. It takes {', '.join(cls._fields)}.")
        for name, value in given.items():
            if name == "wait_s" and not (type(value) in (int, float) and 0 < value <= 60):
                raise InputError(f"wait_s cannot be {value!r}: it should be a number above 0, up to 60.")
            if name == "trust_received" and not isinstance(value, bool):
                raise InputError(f"trust_received cannot be {value!r}: it should be true or false.")
            if name not in ("wait_s", "trust_received") and not isinstance(value, str):
                raise InputError(f"{name} cannot be {value!r}: it should be text.")
        options = cls(**given)
        if not SOCKET_NAME.fullmatch(options.socket):
            raise InputError(f"socket cannot be {options.socket!r}: it should be {A_SOCKET_NAME}.")
        return options

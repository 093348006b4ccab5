"""Which releases of a connector and a host tier can talk. CONTRIBUTING.md says what a release may change.

A connector's first bytes are its greeting. The host tier answers as at any other socket, or else with a refusal in
plain text. That exchange must never change, since it is how two releases find out that they differ.
"""

import struct
from typing import Any, NamedTuple, get_args, get_type_hints

from kvtide.core.protocol.connector import FromConnector, ToConnector
from kvtide_service.net import wire

VERSION = 1  # raise it for any change but a new message, or a new last field that has a default

_NAME = b"kvtide connector"
_GREETING = struct.Struct("<24sII")


def _messages_in(hint: Any) -> set[type]:
    if wire.is_message(hint):
        return {hint}.union(*map(_messages_in, get_type_hints(hint).values()))
    return set[type]().union(*map(_messages_in, get_args(hint)))


_KINDS = _messages_in(FromConnector | ToConnector)
MESSAGES = {tag: kind for tag, kind in wire.MESSAGES.items() if kind in _KINDS}  # with their parts
REVISION = sum(1 + len(get_type_hints(kind)) for kind in _KINDS)  # so each addition raises it


class Greeting(NamedTuple):
    version: int
    revision: int

    @classmethod
    def ours(cls) -> "Greeting":
        return cls(VERSION, REVISION)

    @classmethod
    def unpack(cls, said: bytes) -> "Greeting | None":
        """Return None for bytes that are no greeting."""
        name, version, revision = _GREETING.unpack(said)
        return cls(version, revision) if name.rstrip(b"\0") == _NAME else None

    def pack(self) -> bytes:
        return _GREETING.pack(_NAME, *self)


def why_incompatible(greeting: Greeting | None) -> str:
    """Return why this host tier cannot serve a connector, or "" if it can."""
    if greeting is None:
        return "an engine's connector is older than the protocol's versions. Upgrade the kvtide in its environment."
    if greeting.version == VERSION:
        return ""
    older = "the kvtide in the engine's environment" if greeting.version < VERSION else "the kvtide service"
    return (
        f"an engine's connector speaks version {greeting.version} of the protocol, and the host tier version "
        f"{VERSION}. Upgrade {older}."
    )

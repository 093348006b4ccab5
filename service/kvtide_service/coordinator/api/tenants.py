"""Who a token belongs to, and how much each tenant weighs."""

import hmac
import re
import secrets
from pathlib import Path

import yaml

from kvtide.errors import InputError
from kvtide_service.limits import MAX_WEIGHT
from kvtide_service.net.credentials import check_token
from kvtide_service.settings.files import read_yaml

OPERATOR = "operator"  # also the tenant of every caller, if the service has no tokens
MIN_TOKEN_CHARS = 20
MIN_DISTINCT_CHARS = 8

_KEY = secrets.token_bytes(32)


class Tenants:
    """One version of the tokens file. A file has at least the operator's token, so no version lets everyone in."""

    def __init__(self, tokens_file: Path | None) -> None:
        self._by_digest: dict[bytes, str] = {}
        tokens, weights = _read(tokens_file) if tokens_file else ({}, {})
        self.weights = dict.fromkeys([OPERATOR, *tokens], 1.0) | weights
        for name, its_tokens in tokens.items():
            for token in its_tokens:
                if (first := self._by_digest.setdefault(_digest(token), name)) != name:
                    raise InputError(f"{first} and {name} have the same token in {tokens_file}. Give each its own.")

    def identify(self, authorization: str) -> str | None:
        """The tenant that this header names."""
        return self.owner(self.digest_of(authorization))

    def digest_of(self, authorization: str) -> bytes:
        """Return the digest of a header's token, which is the same in every version. It is empty if there is none."""
        scheme, _, token = authorization.partition(" ")
        return _digest(token.strip()) if self._by_digest and scheme.lower() == "bearer" else b""

    def owner(self, digest: bytes) -> str | None:
        return self._by_digest.get(digest) if self._by_digest else OPERATOR


def _digest(token: str) -> bytes:
    """Only keyed digests are compared, so the time that it takes says nothing about any token."""
    return hmac.digest(_KEY, token.encode(errors="replace"), "sha256")


def _read(file: Path) -> tuple[dict[str, list[str]], dict[str, float]]:
    data = read_yaml(file, yaml.BaseLoader)  # which leaves a token of digits as it was written
    data = {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}
    tenants, weights = data.pop("tenants", None) or {}, data.pop("weights", None) or {}
    if data.keys() != {OPERATOR} or not isinstance(tenants, dict) or not isinstance(weights, dict):
        raise InputError(
            f"{file} should have `operator: TOKEN`, and may have `tenants: {{NAME: TOKEN}}` and "
            "`weights: {NAME: WEIGHT}`, and no more."
        )
    for place, name in enumerate(tenants, 1):
        if name == OPERATOR or not re.fullmatch(r"[\w.@-]{1,64}", name):
            raise InputError(
                f"tenant {place} in {file} needs another name: up to 64 letters, digits and ._-@, and not {OPERATOR}."
            )
    tokens = {name: _tokens(value, f"the token of {name} in {file}") for name, value in (data | tenants).items()}
    for place, (name, weight) in enumerate(weights.items(), 1):
        if name not in tokens:
            raise InputError(f"weight {place} in {file} is for no tenant. Use a name from `tenants`, or {OPERATOR}.")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", str(weight)) or int(weight) > MAX_WEIGHT:
            raise InputError(f"the weight of {name} in {file} should be a whole number from 1 to {MAX_WEIGHT:,}.")
    return tokens, {name: float(weight) for name, weight in weights.items()}


def _tokens(value: object, whose: str) -> list[str]:
    """Check one token or a list of them. A tenant has two while its clients change from one to the other."""
    listed = value if isinstance(value, list) and value else [value]
    tokens = [token.strip() if isinstance(token, str) else "" for token in listed]
    for token in tokens:
        check_token(token, whose)
        if len(token) < MIN_TOKEN_CHARS or len(set(token)) < MIN_DISTINCT_CHARS:
            raise InputError(
                f"{whose} is too easy to guess: it needs {MIN_TOKEN_CHARS} characters, {MIN_DISTINCT_CHARS} of them "
                "different. Make one with `openssl rand -hex 32`."
            )
    return tokens

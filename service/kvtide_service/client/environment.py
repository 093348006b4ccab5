"""The variables that stand in for a client's arguments, in Python and on the command line."""

import os

from kvtide.errors import InputError
from kvtide_service.client.channel import Access
from kvtide_service.net.addresses import DEFAULT_ADDRESS

ADDRESS = "KVTIDE_ADDRESS"
TOKEN = "KVTIDE_TOKEN"
TOKEN_FILE = "KVTIDE_TOKEN_FILE"
TLS_CA = "KVTIDE_TLS_CA"
CLIENT_CERT = "KVTIDE_CLIENT_CERT"  # KVTIDE_TLS_CERT and KVTIDE_TLS_KEY are the service's own
CLIENT_KEY = "KVTIDE_CLIENT_KEY"
ALLOW_PLAINTEXT = "KVTIDE_ALLOW_PLAINTEXT"


def default_address() -> str:
    return os.environ.get(ADDRESS) or DEFAULT_ADDRESS


def with_environment(given: Access) -> Access:
    """Fill in the arguments that are left out. One that is given stays, even as None."""
    found = Access(
        tls_ca=os.environ.get(TLS_CA), tls_cert=os.environ.get(CLIENT_CERT), tls_key=os.environ.get(CLIENT_KEY)
    )
    if "token" not in given and not given.get("token_file"):
        file = None if "token_file" in given else os.environ.get(TOKEN_FILE)
        found |= Access(token_file=file) if file else Access(token=os.environ.get(TOKEN) or None)
    if "allow_plaintext" not in given and (value := os.environ.get(ALLOW_PLAINTEXT)):
        found["allow_plaintext"] = _is_true(value)
    return found | given


def _is_true(value: str) -> bool:
    from pydantic import TypeAdapter, ValidationError  # it is slow to import, and seldom needed

    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f"{ALLOW_PLAINTEXT} is {value!r}, and should be true or false.") from None

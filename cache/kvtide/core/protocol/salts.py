"""The `cache_salt` of a lease, by which a connector tells whose a request is. The engine itself knows no tenants."""

import hmac

from kvtide.core.pages.keys import digest

TENANT_PART = 40  # the characters that name the tenant. A whole salt has 72, and vLLM takes up to 128


def tenant_part(secret: bytes, tenant: str) -> str:
    """How each of a tenant's salts begins. It cannot be guessed, and does not depend on the tenant's token."""
    return f"kvtide-{_signed(secret, tenant)}-"


def cache_salt(secret: bytes, tenant: str, salt: str) -> str:
    """It covers the salt that the tenant has asked for. Knowing one of them does not help to guess another."""
    return tenant_part(secret, tenant) + _signed(secret, tenant, salt)


def _signed(secret: bytes, *fields: str) -> str:
    return hmac.digest(secret, digest(*map(str.encode, fields)), "sha256")[:16].hex()

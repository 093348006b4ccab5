"""Whose a page is. Keys are opaque, so each page also has a label, by which a tier can find or count a set of them."""

from zlib import crc32

TENANT_SHIFT = 32
SALT, ADAPTER, TENANT = 0xFFFF, 0xFFFF << 16, -1 << TENANT_SHIFT  # the parts of a label
DEAD = -1  # invalidated: the page is freed when its last holder lets go


def label_of(tenant: int, salt: str, adapter: str) -> int:
    """Two of a tenant's salts, or two of its adapters, look alike one time in 65,536."""
    return tenant << TENANT_SHIFT | crc32(adapter.encode()) << 16 & ADAPTER | crc32(salt.encode()) & SALT

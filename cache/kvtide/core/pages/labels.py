"""Whose a page is. Keys are opaque, so each page also has a label, by which a tier can find or count a set of them."""

from zlib import crc32

import numpy as np

from kvtide.core.pages.arrays import Ints

TENANT_SHIFT = 32
SALT, ADAPTER, TENANT = 0xFFFF, 0xFFFF << 16, -1 << TENANT_SHIFT  # the parts of a label
DEAD = -1  # invalidated: the page is freed when its last holder lets go


def label_of(tenant: int, salt: str, adapter: str) -> int:
    """Two of a tenant's salts, or two of its adapters, look alike one time in 65,536."""
    return tenant << TENANT_SHIFT | crc32(adapter.encode()) << 16 & ADAPTER | crc32(salt.encode()) & SALT


def tenants_of(labels: Ints, tenants: int) -> Ints:
    """A dead page counts as the first tenant's, and one from a coordinator that had more tenants as the last's."""
    return (labels >> TENANT_SHIFT).clip(0, tenants - 1)


def bytes_by_tenant(labels: Ints, sizes: Ints, tenants: int) -> Ints:
    return np.bincount(tenants_of(labels, tenants), sizes, tenants).astype(np.int64)

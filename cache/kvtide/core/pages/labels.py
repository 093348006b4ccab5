"""A label packs the tenant, adapter and salt of a page into an int. Keys are opaque, so purges and quotas use it."""

from zlib import crc32

import numpy as np

from kvtide.core.pages.arrays import Ints

TENANT_SHIFT = 32
SALT, ADAPTER, TENANT = 0xFFFF, 0xFFFF << 16, -1 << TENANT_SHIFT  # the parts of a label
DEAD = -1  # invalidated: the page is freed with its last reference


def label_of(tenant: int, salt: str, adapter: str) -> int:
    """Return the label. Two of a tenant's salts, or two of its adapters, collide one time in 65,536."""
    return tenant << TENANT_SHIFT | crc32(adapter.encode()) << 16 & ADAPTER | crc32(salt.encode()) & SALT


def tenants_of(labels: Ints, tenants: int) -> Ints:
    """Return each label's tenant: the first for DEAD, and the last if an earlier coordinator had more tenants."""
    return (labels >> TENANT_SHIFT).clip(0, tenants - 1)


def bytes_by_tenant(labels: Ints, sizes: Ints, tenants: int) -> Ints:
    return np.bincount(tenants_of(labels, tenants), sizes, tenants).astype(np.int64)

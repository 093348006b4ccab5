"""A label packs a page's served name, tenant, adapter and salt. Keys are opaque, so purges and quotas use it."""

from zlib import crc32

import numpy as np

from kvtide.core.pages.arrays import Ints

TENANT_SHIFT, MODEL_SHIFT = 32, 48
SALT, ADAPTER, TENANT, MODEL = 0xFFFF, 0xFFFF << 16, 0xFFFF << TENANT_SHIFT, 0x7FFF << MODEL_SHIFT  # a label's parts
DEAD = -1  # invalidated: the page is freed with its last reference


def label_of(tenant: int, salt: str, adapter: str, served_name: str = "") -> int:
    """Return the label. Two salts, or two adapters, collide one time in 65,536, and two names twice as often."""
    names = crc32(adapter.encode()) << 16 & ADAPTER | crc32(salt.encode()) & SALT
    return crc32(served_name.encode()) << MODEL_SHIFT & MODEL | tenant << TENANT_SHIFT | names


def tenant_number(label: int) -> int:
    """Return the number of the label's tenant. A DEAD label counts as the first tenant's."""
    return (max(0, label) & TENANT) >> TENANT_SHIFT


def tenants_of(labels: Ints, tenants: int) -> Ints:
    """Return each label's tenant: the first for DEAD, and the last if an earlier coordinator had more tenants."""
    numbers: Ints = (np.maximum(labels, 0) & TENANT) >> TENANT_SHIFT
    return numbers.clip(0, tenants - 1)


def bytes_by_tenant(labels: Ints, sizes: Ints, tenants: int) -> Ints:
    return np.bincount(tenants_of(labels, tenants), sizes, tenants).astype(np.int64)

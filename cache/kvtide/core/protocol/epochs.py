"""The root of each chain of keys, with its epoch and its salt. To invalidate is to begin a new epoch."""

import hmac
import math
from array import array
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.keys import Key, digest, root_key
from kvtide.core.pages.labels import ADAPTER, DEAD, MODEL, SALT, TENANT, TENANT_SHIFT, label_of, tenant_number
from kvtide.core.protocol.host import KeyState
from kvtide.core.protocol.store import Place

BY_SALT, BY_ADAPTER, BY_MODEL, EVERYTHING = TENANT | SALT, TENANT | ADAPTER, MODEL, 0
MASKS = BY_SALT, BY_ADAPTER, TENANT, BY_MODEL, EVERYTHING
VACANT = "*"  # stands for the tenant of a number that is not in use
EXPLAIN_S = 600.0  # for how long misses are traced to an invalidation, which takes a second hash of the prompt
KEPT_ROOTS = 1024  # most requests have the scope of a recent one
TENANT_PART = 40  # the characters that name the tenant. A whole salt has 72, and vLLM takes up to 128


class Scope(NamedTuple):
    """Whose a request is. Two requests share KV only if all of this but the served name is equal."""

    tenant: str = ""
    salt: str = ""
    adapter: str = ""
    model: Key = b""
    adapter_digest: bytes = b""  # a request names its adapter, and only the engine knows the content behind that name
    served_name: str = ""  # behind a connector, so that one model can be invalidated


PLAIN = Scope()  # where there is one tenant


class Epoch(NamedTuple):
    serial: int = 0
    previous: int = 0
    began_s: float = -math.inf
    row: int = 0  # in the table


class Epochs:
    """An epoch belongs to a part of a label, so a tenant has at most 2 x 65,536 of them.

    They count up from the coordinator's incarnation. So a new coordinator that cannot `restore` them hits no old key.

    A label has its tenant's number, and so do the rows of a disk. A tenant therefore keeps its number across restarts,
    wherever the tokens file lists it. With `unnamed_first`, the first tenant's name is left out of its keys: behind
    a connector, that tenant has whatever is stored without a lease's salt.
    """

    def __init__(self, tenants: Iterable[str], incarnation: int, *, unnamed_first: bool = False) -> None:
        first, *others = tenants
        self._names = {first: "" if unnamed_first else first} | {name: name for name in others}  # as keys have them
        self._number([self._names[first], *others])
        self._serials = count(incarnation)
        self._epochs: dict[tuple[int, int], Epoch] = {}  # by a mask, and a label's bits under it
        self._table = array("q")  # the same, as a KeyState has it
        self._followed: Mapping[Place, int] | None = None  # a store's epochs, while these are exactly the same
        self.begin(0, EVERYTHING, -math.inf)

    def number_of(self, tenant: str) -> int:
        return self._numbers[tenant]

    def tenant_of(self, label: int) -> str:
        """Return the first tenant for a number that is no longer in use."""
        return self._by_number.get(tenant_number(label)) or next(iter(self._names))

    def table(self) -> Ints:
        return np.array(self._table, np.int64)

    def restore(self, key_state: KeyState) -> None:
        """Go on from an earlier coordinator's epochs. A new tenant begins one, in case its name was used before."""
        rows = key_state.epochs.reshape(-1, 3).tolist()
        self._serials = count(max(next(self._serials), *(serial + 1 for _, _, serial in rows)))
        self._epochs = {}
        self._table = array("q")
        present = set(self.tenants)
        kept = [name if name in present else VACANT for name in key_state.tenants]
        for mask, bits, serial in rows:
            if mask in (EVERYTHING, BY_MODEL, DEAD):
                self._set(mask, bits, serial, -math.inf)
            elif kept[tenant_number(bits)] != VACANT:
                # On a disk of the first release, a tenant's mask has all the upper bits.
                self._set(mask & (BY_SALT | BY_ADAPTER), bits, serial, -math.inf)
        self.begin(DEAD, DEAD, -math.inf)  # it covers nobody, and keeps a departed tenant's serials from coming again
        added = present - {*key_state.tenants, VACANT}
        self._number(_with_added(kept, [name for name in self.tenants if name in added]))
        for number, name in enumerate(self.tenants):
            if name in added:
                self.begin(number << TENANT_SHIFT, TENANT, -math.inf)

    def add(self, tenants: Iterable[str]) -> None:
        """Give a number to each of these tenants that has none. No other tenant's number changes."""
        added = {name: name for name in tenants if name not in self._names}
        self._followed = None
        self._names |= added
        self._number(_with_added(self.tenants, added))

    def label(self, scope: Scope) -> int:
        return label_of(self._numbers[scope.tenant], scope.salt, scope.adapter, scope.served_name)

    def root(self, scope: Scope) -> Key:
        return self._root(scope, self.serial(self.label(scope)))

    def serial(self, label: int) -> int:
        return max(self._of(label)).serial

    def begin(self, label: int, mask: int, now_s: float) -> None:
        """Give new keys to every scope whose label agrees with this one under the mask."""
        self._followed = None
        self._set(mask, label & mask, next(self._serials), now_s)

    def former_root(self, scope: Scope, now_s: float) -> Key | None:
        """Return the root that this scope had before its last invalidation, if that was recent."""
        if now_s > self._latest_s + EXPLAIN_S:
            return None
        *others, current = sorted(self._of(self.label(scope)))
        if now_s > current.began_s + EXPLAIN_S:
            return None
        return self._root(scope, max([current.previous, *(epoch.serial for epoch in others)]))

    # The same epochs as a store has them, with tenants' names in place of their numbers.

    def place_of(self, label: int, mask: int) -> Place:
        return self.tenants[tenant_number(label)] if mask & TENANT else "", mask, label & mask & ~TENANT

    def has_tenant_of(self, place: Place) -> bool:
        return not place[1] & TENANT or place[0] in self._key_numbers

    def label_at(self, place: Place) -> tuple[int, int]:
        """Return the label and the mask of a place whose tenant it has."""
        tenant, mask, bits = place
        return bits | (self._key_numbers[tenant] << TENANT_SHIFT if mask & TENANT else 0), mask

    def by_place(self) -> dict[Place, int]:
        return {self.place_of(bits, mask): one.serial for (mask, bits), one in self._epochs.items() if mask != DEAD}

    def follow(self, serials: Mapping[Place, int], now_s: float) -> None:
        """Replace the epochs with a store's. Those that it begins itself from now on are later than all of them."""
        self._serials = count(max(next(self._serials), max(serials.values()) + 1))
        followed, self._followed = self._followed, dict(serials)
        if followed and followed.keys() <= serials.keys():
            for place, serial in sorted(serials.items() - followed.items()):
                if self.has_tenant_of(place):
                    bits, mask = self.label_at(place)
                    self._set(mask, bits, serial, now_s)
            return
        earlier, self._epochs = self._epochs, {}
        self._table = array("q")
        for place in filter(self.has_tenant_of, serials):
            bits, mask = self.label_at(place)
            epoch = earlier.get((mask, bits), Epoch())
            if epoch.serial != serials[place]:
                epoch = Epoch(serials[place], epoch.serial, now_s)
                self._latest_s = now_s
            self._epochs[mask, bits] = epoch._replace(row=len(self._table))
            self._table.extend((mask, bits, epoch.serial))

    def _number(self, names: list[str]) -> None:
        self.tenants = tuple(names)
        numbers = self._key_numbers = {name: number for number, name in enumerate(names)}
        self._numbers = {tenant: numbers[name] for tenant, name in self._names.items()}
        self._by_number = {number: tenant for tenant, number in self._numbers.items()}

    def _set(self, mask: int, bits: int, serial: int, now_s: float) -> None:
        was = self._epochs.get((mask, bits), Epoch(row=len(self._table)))
        self._epochs[mask, bits] = Epoch(serial, was.serial, now_s, was.row)
        self._latest_s = now_s
        self._table[was.row : was.row + 3] = array("q", (mask, bits, serial))

    def _of(self, label: int) -> list[Epoch]:
        return [epoch for mask in MASKS if (epoch := self._epochs.get((mask, label & mask)))]

    def _root(self, scope: Scope, epoch: int) -> Key:
        return _hashed_root(scope, self._names[scope.tenant], epoch)


@lru_cache(KEPT_ROOTS)
def _hashed_root(scope: Scope, tenant_name: str, epoch: int) -> Key:
    model = digest(scope.model, scope.adapter_digest) if scope.adapter_digest else scope.model
    return root_key(digest(model, tenant_name.encode(), b"%d" % epoch), scope.salt, scope.adapter.encode())


def _with_added(numbered: Iterable[str], added: Iterable[str]) -> list[str]:
    """Return the tenants by number. Those that are added take the vacant numbers first."""
    rest = iter(added)
    return [*(next(rest, VACANT) if name == VACANT else name for name in numbered), *rest]


def tenant_part(secret: bytes, tenant: str) -> str:
    """How each of a tenant's salts begins. It cannot be guessed, and does not depend on the tenant's token."""
    return f"kvtide-{_signed(secret, tenant)}-"


def cache_salt(secret: bytes, tenant: str, salt: str) -> str:
    """Return a lease's salt, by which a connector tells whose a request is. The engine itself knows no tenants.

    It covers the salt that the tenant has asked for. Knowing one of them does not help to guess another.
    """
    return tenant_part(secret, tenant) + _signed(secret, tenant, salt)


def _signed(secret: bytes, *fields: str) -> str:
    return hmac.digest(secret, digest(*map(str.encode, fields)), "sha256")[:16].hex()

"""The store's epochs: numbered objects, each with the whole table, of which the last counts.

A writer adds the next number only if it is absent, and so has seen all that came before. Every kind of store can do
that, whereas some cannot update an object on a condition.
"""

import errno
import re

from kvtide.core.protocol.store import SERIAL_STEP, WHOLE_CACHE, Proposal, SharedKeys, with_model_keys
from kvtide.memory.store.bucket import Bucket
from kvtide.memory.store.objects import seal, unseal

EPOCHS = "epochs"
NAME = re.compile(rf"{EPOCHS}/\d{{12}}", re.ASCII)
KEPT = 32  # of the latest objects
MAX_TRIES = 64


class EpochLog:
    """One thread at a time may use it."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._number = 0  # of the object that it has last read or written
        self._known: SharedKeys | None = None  # what that holds

    def sync(self, proposal: Proposal) -> SharedKeys | None:
        """Record a proposal, and return what the store then has. None if it has nothing, and there is no seed.

        Raises OSError, after which the proposal may or may not have been recorded.
        """
        for _ in range(MAX_TRIES):
            last = max(self._numbers(), default=0)
            try:
                stored = self._read(last) if last else None
            except FileNotFoundError:
                continue
            if not (stored or self._known or proposal.seed):
                return None
            shared = self._merge(stored, last, proposal)
            if shared == stored or self._append(last := last + 1, shared):
                self._number, self._known = last, shared
                return shared
        raise OSError(errno.EBUSY, "other services keep changing the epochs")

    def _merge(self, stored: SharedKeys | None, number: int, proposal: Proposal) -> SharedKeys:
        """Epochs that were deleted, damaged or rolled back may have lost an invalidation, so all is invalidated."""
        known = self._known
        if stored is None:
            is_intact = known is None and not number
            shared = known or proposal.seed
            assert shared
            shared = shared._replace(origin=self._now_ns())
        else:
            is_intact = known is None or (stored.origin == known.origin and number >= self._number)
            shared = stored
        if places := [*proposal.invalidated, *([] if is_intact else [WHOLE_CACHE])]:
            serials = [*shared.epochs.values(), *(known.epochs.values() if known else ())]
            first = max(self._now_ns(), max(serials) + SERIAL_STEP)
            shared = shared._replace(epochs=shared.epochs | {place: first + at for at, place in enumerate(places)})
        model_keys = with_model_keys(shared.model_keys, proposal.model_keys)
        return shared._replace(secret=shared.secret or proposal.secret, model_keys=model_keys)

    def _append(self, number: int, shared: SharedKeys) -> bool:
        """Returns False if another writer was first."""
        rows = [[*place, serial] for place, serial in shared.epochs.items()]
        record = seal(_name(number), [shared.origin, rows, shared.secret, list(shared.model_keys.items())])
        try:
            self._bucket.put(_name(number), record, if_absent=True)
        except FileExistsError:
            return False
        numbers = self._numbers()
        if max(numbers, default=0) >= number + KEPT:  # so this number may have been used, and deleted since
            return False
        for old in numbers:
            if old <= number - KEPT:
                self._bucket.delete(_name(old))
        return True

    def _read(self, number: int) -> SharedKeys | None:
        if (fields := unseal(_name(number), self._bucket.get(_name(number)))) is None:
            return None
        origin, rows, secret, model_keys = fields
        epochs = {(tenant, mask, bits): serial for tenant, mask, bits, serial in rows}
        return SharedKeys(origin, epochs, secret, dict(model_keys))

    def _numbers(self) -> list[int]:
        return [int(name[-12:]) for name in self._bucket.names(EPOCHS) if NAME.fullmatch(name)]

    def _now_ns(self) -> int:
        return int(self._bucket.wall_s() * 1e9)


def _name(number: int) -> str:
    return f"{EPOCHS}/{number:012d}"

"""The fair queue's order, beside one that is worked out from nothing."""

from random import Random

import numpy as np
import pytest

from kvtide.core.coordinator.queue import FairQueue
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.request import new_request

SHARES = {name: 2.0**-number for number, name in enumerate("abcde", 1)}


def entry_of(handle, tenant, length):
    request = new_request(handle, np.zeros(length, np.uint32), 1, b"root", 16, reuse=True)
    return RequestState(request, handle, scope=Scope(tenant))


@pytest.mark.parametrize("seed", range(10))
def test_each_request_has_the_turn_that_its_tenants_earlier_ones_leave_it(seed):
    random, queue, waiting = Random(seed), FairQueue(SHARES), []
    for handle in range(200):
        if not waiting or random.random() < 0.6:
            waiting.append(entry_of(handle, random.choice([*SHARES]), random.randint(1, 50)))
            queue.add(waiting[-1])
        else:
            queue.remove(entry := waiting.pop(random.randrange(len(waiting))))
            queue.charge(entry)
        served, turns = {name: tenant.served for name, tenant in queue._tenants.items()}, {}
        for entry in waiting:
            turns[entry] = served[entry.scope.tenant], entry.handle
            served[entry.scope.tenant] += (len(entry.request.tokens) + 1) / SHARES[entry.scope.tenant]
        assert [entry for _, entry in queue.scan()] == sorted(waiting, key=turns.get)
        assert len(queue) == len(waiting)


def test_a_request_that_a_scan_has_found_blocked_goes_ahead_of_every_turn():
    queue, entries = FairQueue(SHARES), [entry_of(handle, name, 8) for handle, name in enumerate(SHARES)]
    for entry in entries:
        queue.add(entry)
    assert [entry for _, entry in queue.scan()] == entries
    entries[3].scheduling.blocked_s = 0.0
    assert next(queue.scan())[1] is entries[3]

"""A release may only add to the connectors' protocol."""

import asyncio
import json
from typing import NamedTuple

import msgpack
import numpy as np
import pytest

from connector_protocol import RECORD, breaks, protocol
from kvtide.core.protocol.connector import Attach
from kvtide.core.protocol.host import Complete, Grant, PrepareLoad, Slots
from kvtide_service.actors.host.connector_checks import check_from_connector
from kvtide_service.coordinator.api.status import status_of
from kvtide_service.net import compatibility, wire
from kvtide_service.net.compatibility import Greeting
from kvtide_service.net.stream import Link, RefusedError, dial
from service.net.test_bad_messages import HELLO, KEYS, Connector, Raw, eventually, service


def test_the_protocol_has_only_been_added_to_and_each_addition_is_recorded():
    recorded = json.loads(RECORD.read_text())
    if recorded["version"] == compatibility.VERSION:
        broken = breaks(recorded["messages"], protocol())
        assert not broken, "this cuts off running engines. Add last fields with defaults instead, or raise VERSION"
    now = compatibility.VERSION, protocol()
    assert (recorded["version"], recorded["messages"]) == now, "run `python tests/connector_protocol.py` to record it"


def test_the_rule_allows_a_new_message_and_a_last_field_with_a_default_and_nothing_else():
    def message(*fields, defaults=None):
        kind = NamedTuple("Ask", fields)
        kind._field_defaults = defaults or {}
        return kind

    op, size, flag = ("op", int), ("size", int), ("flag", bool)
    old = protocol({1: message(op, size)})
    assert not breaks(old, protocol({1: message(op, size, flag, defaults={"flag": False}), 2: message(op)}))
    for changed in message(op), message(size, op), message(op, ("size", int | None)), message(op, size, flag):
        assert breaks(old, protocol({1: changed})) == ["Ask"]
    assert breaks(old, protocol({2: message(op, size)})) == ["Ask"]


def test_the_bytes_of_the_first_release_mean_what_they_did():
    greeting = b"kvtide connector" + bytes(8) + bytes([1, 0, 0, 0, 9, 0, 0, 0])
    assert Greeting.unpack(greeting) == (1, 9) and Greeting(1, 9).pack() == greeting
    decoder = wire.decoder()
    decoder.feed(bytes.fromhex("92c70060 92c70000cd100095c7003a07c391c70000d77e0500000000000000"))
    attach, complete = decoder
    assert attach == Attach((4096,)) and complete[:3] == (7, True, ()) and complete.read.tolist() == [5]
    check_from_connector(attach)


def later(message, *fields):
    """The message as a later release sends it, with further fields."""
    tag = next(tag for tag, kind in wire.MESSAGES.items() if kind is type(message))
    return [msgpack.ExtType(tag, b""), *message, *fields]


NEW_MESSAGE = [msgpack.ExtType(125, b""), "a field", np.arange(3)]


def test_a_connector_leaves_out_what_a_later_host_tier_has_added():
    heard, grant = [], Grant(1, 2, 3)
    link = Link(heard.extend, later_release=True)
    link.data_received(
        wire.encode(NEW_MESSAGE) + wire.encode(later(grant, [NEW_MESSAGE], 5)) + wire.encode(Complete(1))
    )
    assert repr(heard) == repr([grant, Complete(1)])


@pytest.mark.parametrize("revisions_ahead", [-1, 0, 1])
def test_a_host_tier_leaves_out_the_additions_of_a_later_connector_and_still_checks_the_rest(revisions_ahead):
    async def main():
        async with service() as (runtime, _, endpoint):
            greeting = Greeting(compatibility.VERSION, compatibility.REVISION + revisions_ahead)
            hello = later(HELLO._replace(served=later(HELLO.served, NEW_MESSAGE)), "new")
            for added in NEW_MESSAGE, hello:
                connector = await Connector.of(endpoint._replace(secret=greeting.pack()))
                assert await connector.say(Raw(wire.encode(later(Attach((4096,)))[:2]))) is None  # an earlier release's
                rejection = await connector.say(Raw(wire.encode(added)), PrepareLoad(1, KEYS))
                if revisions_ahead <= 0:
                    assert "cannot be decoded" in rejection
                else:
                    assert any(isinstance(answer, Slots) and answer.granted for answer in connector.heard)
                    await eventually(lambda added=added: len(runtime.core.cluster.ranks) == 1 + (added is hello))
                    assert "valid integer" in await connector.say(Raw(wire.encode(later(PrepareLoad("2", KEYS), 1))))
                connector.link.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("greeting", "advice"),
    [
        (Greeting(compatibility.VERSION + 1, 0).pack(), "Upgrade the kvtide service"),
        (Greeting(compatibility.VERSION - 1, 0).pack(), "Upgrade the kvtide in the engine's environment"),
        (bytes(range(32)), "older than the protocol's versions"),
    ],
    ids=["later", "earlier", "first release"],
)
def test_an_incompatible_connector_gets_no_arena_and_status_says_why(greeting, advice):
    async def main():
        async with service() as (runtime, _, endpoint):
            told = Greeting.unpack(greeting) is not None
            with pytest.raises(RefusedError if told else ConnectionRefusedError, match=advice if told else "closed"):
                await asyncio.to_thread(dial, endpoint._replace(secret=greeting))
            await eventually(lambda: any(advice in fault.cause for fault in status_of(runtime).faults))

    asyncio.run(main())

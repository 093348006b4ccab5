from typing import NamedTuple

import numpy as np
import pytest

from kvtide.core.pages.pool import Change
from kvtide.core.protocol import connector, host, rank
from kvtide.core.protocol import request as request_module
from kvtide.core.protocol.rank import Declined, RankReport, RankState, Ready, Suspended
from kvtide.core.protocol.request import Request, WaitReason
from kvtide_service.net import wire
from kvtide_service.net.wire import is_message


def test_nested_messages_come_back_with_their_types_however_the_bytes_are_cut():
    request = Request(1 << 62, np.array([7], np.uint32), 3, bytes(32), [], stop_tokens=(1, 2))
    events = [Ready(), Declined(1, WaitReason("pace", 2)), Suspended(request)]
    report = RankReport(5, events, RankState(counters={"steps": 1}), [Change(True, [bytes(32)]), Change(False, [])])
    decoder, received = wire.decoder(), []
    for byte in wire.encode(report) + wire.encode(()):
        decoder.feed(bytes([byte]))
        received += decoder
    assert repr(received) == repr([report, ()])


def test_every_message_has_a_tag_of_its_own():
    declared = {
        kind
        for module in (connector, host, rank, request_module, wire)
        for kind in vars(module).values()
        if is_message(kind) and kind.__module__ == module.__name__
    }
    assert declared <= set(wire.MESSAGES.values())
    assert len(set(wire.MESSAGES.values())) == len(wire.MESSAGES) and set(wire.MESSAGES) <= set(range(1, 126))
    with pytest.raises(TypeError, match="no tag"):
        wire.encode(NamedTuple("Unlisted", [])())


def test_the_protocol_changes_with_a_tag_or_a_type_and_not_with_a_name():
    def shape(name="Ask", field="keys", hint=list[bytes], tag=1):
        return wire.shape_of({tag: NamedTuple(name, [(field, hint)])})

    assert shape() == shape(name="Question", field="pages")
    assert len({shape(), shape(tag=2), shape(hint=list[int]), shape(hint=list[bytes] | None)}) == 4

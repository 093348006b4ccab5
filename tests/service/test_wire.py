import numpy as np

from kvtide.core.ledger import Change
from kvtide.core.messages import Declined, RankReport, RankState, Ready, Request, Suspended, Wait
from kvtide_service import wire


def test_nested_messages_come_back_with_their_types_however_the_bytes_are_cut():
    request = Request(1 << 62, np.array([7], np.uint32), 3, bytes(32), [], stop_tokens=(1, 2))
    events = [Ready(), Declined(1, Wait("pace", 2)), Suspended(request)]
    report = RankReport(5, events, RankState(counters={"steps": 1}), [Change(True, [bytes(32)]), Change(False, [])])
    decoder, received = wire.decoder(), []
    for byte in wire.encode(report) + wire.encode(()):
        decoder.feed(bytes([byte]))
        received += decoder
    assert repr(received) == repr([report, ()])

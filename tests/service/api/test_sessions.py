"""Session hints, on their way from the clients to the coordinator."""

import pytest

from kvtide_service import InvalidRequest
from serving import answer, prompt


def test_hints_change_no_answer_and_no_key(client_of):
    ann, tokens = client_of("ann"), prompt(1700, 65)
    assert ann.generate(tokens, 4, session="one").tokens == answer(tokens, 4)
    assert ann.generate(tokens, 4, session="two", ends_session=True).cached.total == 64


def test_ending_a_session_cancels_none_of_its_requests(client_of):
    ann, tokens = client_of("ann"), prompt(1701, 40)
    lease = ann.admit(tokens, 4, session="task")
    ann.end_session("task")
    ann.end_session("never heard of")
    assert ann.renew(lease).session == "task"
    assert ann.generate(tokens, 4, lease=lease).tokens == answer(tokens, 4)
    ann.release(lease, ends_session=True)


def test_a_session_needs_a_name_within_the_limit(client_of):
    ann, long = client_of("ann"), "é" * 129
    for call in (ann.generate, ann.admit):
        with pytest.raises(InvalidRequest, match="session has 258 bytes"):
            call([1], 1, session=long)
    with pytest.raises(InvalidRequest, match="session has 258 bytes"):
        ann.end_session(long)
    with pytest.raises(InvalidRequest, match="session is empty"):
        ann.end_session("")

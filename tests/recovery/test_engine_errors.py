"""An engine that raises, in the real service."""

import os
import sys

import pytest

from failing import BREAKS, RAISES
from kvtide_service import KVTideError
from serving import answer, prompt, serve_checking, until


def test_an_error_fails_one_request_and_a_broken_engine_is_restarted():
    env, tokens = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, [5, *prompt(0, 20)]
    with serve_checking("--engine", "failing:load", "--device-tokens", 4096, env=env) as served:
        kv = served.client
        (before,) = kv.status().ranks
        stream = kv.stream(tokens, 900, ignore_eos=True)
        received = list(next(stream).tokens)
        with pytest.raises(KVTideError, match="the engine raised MemoryError: out of memory"):
            kv.generate([RAISES, 7], 4)
        assert received + [token for event in stream for token in event.tokens] == answer(tokens, 900)
        (after,) = kv.status().ranks
        assert (after.incarnation, after.counters["failed_requests"]) == (before.incarnation, 1)
        assert "MemoryError" in served.log

        with pytest.raises(KVTideError):
            kv.generate([BREAKS, 7], 4, timeout=1)
        until(lambda: any(rank.incarnation != before.incarnation for rank in kv.status().ranks))
        assert kv.generate(tokens, 4, ignore_eos=True).tokens == answer(tokens, 4)

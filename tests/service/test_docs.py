"""The manual's samples that call a service, with only the address and the credentials changed."""

import pytest

import kvtide_service
from manual import NEED_A_SERVICE, samples
from serving import prompt


@pytest.mark.parametrize("page", NEED_A_SERVICE)
def test_the_python_samples_run(page, client_of, monkeypatch):
    monkeypatch.setattr(kvtide_service, "Client", lambda address, **access: client_of("ann"))
    given = {name: prompt(len(name), 40) for name in ("token_ids", "prompt", "system_prompt", "conversation")}
    given |= {"kv": client_of("ann"), "prefill": client_of("ann"), "decode": client_of("bob"), "token": "a token"}
    assert samples(page, "python")
    for sample in samples(page, "python"):
        exec(sample, given)

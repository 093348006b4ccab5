"""The clients take what they are not given from the command line's variables."""

import asyncio

import pytest

from kvtide.errors import InputError
from kvtide_service import AsyncClient, Client, Denied
from kvtide_service.client.environment import with_environment


@pytest.fixture
def as_ann(secured, secrets, monkeypatch):
    files = {"TLS_CA": secrets.ca, "CLIENT_CERT": secrets.cert, "CLIENT_KEY": secrets.key}
    for name, value in {"ADDRESS": secured.address, "TOKEN": secrets.tokens["ann"], **files}.items():
        monkeypatch.setenv(f"KVTIDE_{name}", str(value))


def test_both_clients_need_no_argument(as_ann):
    async def describe():
        async with AsyncClient() as client:
            return await client.describe()

    with Client() as client:
        assert client.describe() == asyncio.run(describe())


def test_an_argument_wins_even_if_it_is_none(as_ann):
    with Client(token=None) as client, pytest.raises(Denied, match="needs a bearer token"):
        client.describe()


def test_a_token_file_wins_over_a_token(as_ann, secrets, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_bytes(f"\ufeff{secrets.tokens['operator']}\r\n".encode())
    monkeypatch.setenv("KVTIDE_TOKEN_FILE", str(file))
    with Client() as client:
        assert client.status().ready


def test_only_a_true_value_allows_plaintext(monkeypatch):
    for value, allowed in {"1": True, "True": True, "0": False, "false": False, "": False}.items():
        monkeypatch.setenv("KVTIDE_ALLOW_PLAINTEXT", value)
        assert with_environment({}).get("allow_plaintext", False) == allowed
    monkeypatch.setenv("KVTIDE_ALLOW_PLAINTEXT", "never")
    with pytest.raises(InputError, match="KVTIDE_ALLOW_PLAINTEXT is 'never'"):
        with_environment({})

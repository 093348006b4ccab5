"""Tokens files, certificates, and the settings that are safe to listen with. Nothing here opens a socket."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvtide.errors import InputError
from kvtide_service.client.channel import Target
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.net import credentials
from kvtide_service.net.credentials import read_ca, read_key_pair
from kvtide_service.settings.config import Settings
from serving import Secrets

FIRST, SECOND = "f3a9c1d27b6e48059aa1", "01234567012345670123"


def test_tokens_are_read_as_they_were_written(tmp_path):
    (file := tmp_path / "tokens").write_bytes(f"\ufeffOperator: {FIRST} \r\ntenants:\r\n  no: {SECOND}\r\n".encode())
    identify = Tenants(file).identify
    assert (identify(f"Bearer {FIRST}"), identify(f"bearer {SECOND}"), identify("")) == ("operator", "no", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "operator: TOKEN"),
        (FIRST, "operator: TOKEN"),
        (f"tenants: {{ann: {FIRST}}}", "operator: TOKEN"),
        (f"operator: {FIRST}\nann: {SECOND}", "and no more"),
        (f"operator: {FIRST}\ntenants: [{SECOND}]", "NAME: TOKEN"),
        (f"operator: {FIRST}\nweights: {{{SECOND}: 2}}", "weight 1 .* is for no tenant"),
        *((f"operator: {FIRST}\nweights: {{operator: {bad}}}", "from 1 to 1,000") for bad in (0, 1001, "nan", "[1]")),
        ("operator:", "one word"),
        (f"operator: {FIRST} {SECOND}", "one word"),
        (f"operator: {FIRST[:-1]}", "too easy"),
        (f"operator: {'ab' * 30}", "too easy"),
        (f"operator: {FIRST}\ntenants: {{ann: {FIRST}}}", "operator and ann have the same token"),
        (f"operator: {FIRST}\ntenants: {{operator: {SECOND}}}", "another name"),
        (f"operator: {FIRST}\ntenants:\n  ann: {SECOND}\n  ann: {SECOND}x", "line 4 .* repeats the key of line 3"),
        (f"operator: *{FIRST}", "not YAML at line 1"),
    ],
)
def test_a_faulty_tokens_file_is_refused_without_quoting_a_token(tmp_path, text, cause):
    (file := tmp_path / "tokens").write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        Tenants(file)
    assert FIRST[:10] not in str(raised.value) and SECOND not in str(raised.value)


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "localhost.example:1", "127.0.0.1.example:1"])
def test_listening_beyond_loopback_needs_tokens_and_then_tls_or_a_waiver(listen):
    def load(**flags):
        return Settings.load({"model": "m", "listen": listen, **flags})

    tls = {"tls_cert": "c", "tls_key": "k"}
    for flags in ({}, tls, {"allow_plaintext": True}):
        with pytest.raises(InputError, match="Set --tokens-file"):
            load(**flags)
    with pytest.raises(InputError, match="clear text"):
        load(tokens_file="t")
    assert load(tokens_file="t", **tls).listen == load(tokens_file="t", allow_plaintext=True).listen == listen


@pytest.mark.parametrize("flag", ["tls_cert", "tls_key", "tls_client_ca"])
def test_half_of_the_tls_settings_are_refused(flag):
    with pytest.raises(InputError, match="both --tls-cert and --tls-key"):
        Settings.load({"model": "m", flag: "file"})


def test_a_wrong_key_or_certificate_is_named(secrets, tmp_path):
    with pytest.raises(InputError, match="not the private key"):
        read_key_pair(Secrets(tmp_path).key, secrets.cert)
    with pytest.raises(InputError, match="no PEM certificate"):
        read_ca(secrets.key)


def test_grpc_gets_a_new_certificate_once_and_not_while_a_connection_may_be_picking_up_the_old_one(monkeypatch):
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(credentials, "time", clock)
    files = SimpleNamespace(value="first")
    fetch = credentials.CertificateFetcher(files)
    assert (fetch(), fetch(), clock.now_s) == (None, None, 0)
    files.value = "second"
    assert (fetch(), fetch(), clock.now_s) == ("second", None, credentials.CONTEXT_GRACE_S)
    files.value = "third"
    clock.now_s = 60
    assert (fetch(), clock.now_s) == ("third", 60)  # with no recent connection there is nothing to wait for


@pytest.mark.parametrize(
    ("address", "access", "kind"),
    [
        ("service.example:1", {"token": FIRST}, "secure_channel"),
        ("service.example:1", {"token": FIRST, "allow_plaintext": True}, "insecure_channel"),
        ("127.0.0.1:1", {"token": FIRST}, "insecure_channel"),
    ],
)
def test_a_client_sends_no_token_beyond_loopback_in_clear_text_unless_told_to(address, access, kind):
    Target(address, **access).channel(api := Mock())
    assert [name for name, _, _ in api.method_calls] == [kind]

"""Files that change while a process runs, without the process."""

import os
import ssl
from functools import partial
from pathlib import Path

import pytest
import trustme

from kvtide.errors import InputError
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.coordinator.config_file import ConfigFile
from kvtide_service.gateway.server import _tls
from kvtide_service.settings import reload
from kvtide_service.settings.config import COORDINATOR_SETTINGS, Settings
from kvtide_service.settings.gateway import GatewaySettings
from kvtide_service.settings.reload import Reloaded
from serving import Secrets, mount

OLD, NEW = "0123456789abcdef0123", "fedcba9876543210fedc"


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(reload, "SETTLE_S", 0)


def tokens_in(file):
    return Reloaded("tokens", [file], partial(Tenants, file))


def accepted(tokens):
    tokens.refresh()
    return [token for token in (OLD, NEW, "") if tokens.value.identify(f"Bearer {token}")]


def in_place(file, text):
    file.write_text(text)


def by_rename(file, text):
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").replace(file)


def as_kubernetes_does(file, text):
    mount(file.parent, {file.name: text.encode()})


@pytest.mark.parametrize("save", [in_place, by_rename, as_kubernetes_does])
def test_a_change_is_seen_however_it_is_saved(save, tmp_path, settled):
    save(file := tmp_path / "tokens.yaml", f"operator: {OLD}")
    tokens = tokens_in(file)
    save(file, f"operator: [{OLD}, {NEW}]")
    assert accepted(tokens) == [OLD, NEW]
    save(file, f"operator: {NEW}\n")
    assert accepted(tokens) == [NEW]


@pytest.mark.parametrize("text", [None, "", "{}", "operator:", "operator: []", f"operator: [{NEW}", "[" * 100_000])
def test_a_broken_file_lets_nobody_new_in_and_is_reported_once(text, tmp_path, settled, caplog):
    (file := tmp_path / "tokens.yaml").write_text(f"operator: {OLD}")
    tokens = tokens_in(file)
    file.unlink() if text is None else file.write_text(text)
    assert accepted(tokens) == accepted(tokens) == [OLD]
    assert str(file) in tokens.failure and NEW not in caplog.text
    assert caplog.text.count("stays in force") == 1
    file.write_text(f"operator: {NEW}")
    assert accepted(tokens) == [NEW] and not tokens.failure


def test_a_file_is_not_read_until_it_has_settled_or_sighup_demands_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reload, "SETTLE_S", 3600)
    (file := tmp_path / "tokens.yaml").write_text(f"operator: {OLD}\n")
    tokens = tokens_in(file)
    file.write_text(f"operator: {NEW}")
    assert accepted(tokens) == [OLD]
    monkeypatch.setattr(Reloaded, "demands", Reloaded.demands + 1)
    assert accepted(tokens) == [NEW]


def test_what_is_read_while_the_file_changes_is_not_used(tmp_path, settled):
    def read():
        if (text := file.read_text()) == "half":
            file.write_text("half and the rest")
        return text

    (file := tmp_path / "file").write_text("first")
    value = Reloaded("file", [file], read)
    file.write_text("half")
    for expected in "first", "half and the rest":
        value.refresh()
        assert value.value == expected


def test_a_pipe_is_read_once(monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, f"operator: {OLD}".encode())
    os.close(writer)
    tokens = tokens_in(Path(f"/dev/fd/{reader}"))
    os.close(reader)
    monkeypatch.setattr(Reloaded, "demands", Reloaded.demands + 1)
    assert accepted(tokens) == [OLD] and not tokens.failure


def shakes_hands(server, ca, own):
    """Whether a client that trusts `ca`, and has a certificate from `own`, is let in."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca.configure_trust(context)
    own.issue_cert("client").configure_cert(context)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = context.wrap_bio(down, up, server_hostname="127.0.0.1"), server.wrap_bio(up, down, server_side=True)
    for end in ends * 2:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            return False
    return bool(ends[1].getpeercert())


def test_the_gateway_takes_a_new_certificate_and_a_new_ca_of_clients(tmp_path, settled):
    secrets = Secrets(tmp_path)
    old = secrets.authority
    context, (files,) = _tls(GatewaySettings(tls_cert=secrets.cert, tls_key=secrets.key, tls_client_ca=secrets.ca))
    assert shakes_hands(context, old, old)
    new = trustme.CA()
    issued = new.issue_cert("127.0.0.1")
    new.cert_pem.write_to_path(secrets.ca)
    issued.cert_chain_pems[0].write_to_path(secrets.cert)
    files.refresh()
    assert "is not the private key" in files.failure and shakes_hands(context, old, old)
    issued.private_key_pem.write_to_path(secrets.key)
    files.refresh()
    assert [shakes_hands(context, *pair) for pair in ((new, new), (old, new), (new, old))] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("engine: none", "no longer sets tokens_file"),
        ("engine: none\ntokens_file: /nowhere", "cannot read /nowhere"),
        ("engine: none\nnodes: many", "nodes in"),
    ],
)
def test_a_config_that_is_broken_or_turns_tokens_off_is_not_followed(text, cause, tmp_path, settled):
    (file := tmp_path / "kvtide.yaml").write_text(f"engine: none\ntokens_file: {Secrets(tmp_path).file}")
    settings = Settings.load({"follow_config": True}, file)
    followed = ConfigFile(settings).settings
    file.write_text(text)
    followed.refresh()
    assert cause in followed.failure and followed.value == settings


def test_following_needs_a_file_and_the_coordinators_settings_exist():
    with pytest.raises(InputError, match="needs --config"):
        Settings.load({"engine": "none", "follow_config": True})
    assert Settings.model_fields.keys() > COORDINATOR_SETTINGS

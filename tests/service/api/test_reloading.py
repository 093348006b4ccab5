"""A real service whose Secret is replaced while it runs."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from secrets import token_hex

import pytest
import trustme
import yaml

from kvtide_service import Client, Denied, KVTideError
from serving import answer, mount, prompt, serve_checking, until


class Secret:
    """The files of one mounted Secret. `tokens` is the content of the tokens file."""

    def __init__(self, folder):
        self.folder, self.files = folder, {}
        self.tokens = {"operator": token_hex(16), "tenants": {"ann": token_hex(16)}}
        self.authority = trustme.CA()
        self.tls = {"tls_ca": folder / "ca", "tls_cert": folder / "cert", "tls_key": folder / "key"}
        self.save(ca=self.authority.cert_pem.bytes(), **pair_from(self.authority))

    def save(self, **files):
        self.files |= {"tokens": yaml.dump(self.tokens, sort_keys=False).encode()} | files
        mount(self.folder, self.files)


def pair_from(authority):
    issued = authority.issue_cert("127.0.0.1")
    return {"cert": issued.cert_chain_pems[0].bytes(), "key": issued.private_key_pem.bytes()}


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    return Secret(tmp_path_factory.mktemp("secret"))


@pytest.fixture(scope="module")
def served(secret):
    at = secret.folder
    files = "--tokens-file", at / "tokens", "--tls-cert", at / "cert", "--tls-key", at / "key"
    flags = "--tls-client-ca", at / "ca", "--device-tokens", 8192, "--metrics-listen", "127.0.0.1:0"
    flags += "--policy", "guaranteed_no_evict"
    with serve_checking(*files, *flags, client={"token": secret.tokens["operator"], **secret.tls}) as served:
        yield served
        assert "Traceback" not in served.log


@pytest.fixture
def client(served, secret):
    return lambda token=None, **access: Client(served.address, token=token, **secret.tls | access)


@pytest.fixture
def tenant_of(client):
    """Returns the tenant that the service takes a new connection with this token for, or None."""

    def tenant_of(token, **access):
        with client(token, **access) as kv, suppress(KVTideError):
            return kv.describe().tenant
        return None

    return tenant_of


def test_a_token_a_certificate_and_its_ca_are_replaced_under_load_with_no_failed_call(
    served, secret, client, tenant_of, tmp_path
):
    def load(worker):
        for seed in count(worker + 1 << 20):
            if done.is_set():
                return
            assert kv.generate(prompt(seed, 40), 50).tokens == answer(prompt(seed, 40), 50)
            if not worker:
                kv.release(kv.admit([1, 2, 3], 1))
            calls.append(worker)

    def after_more_calls():
        before = len(calls)
        until(lambda: len(calls) > before + 20 or any(one.done() and one.result() for one in loads))

    old, new, authority = secret.tokens["tenants"]["ann"], token_hex(16), trustme.CA()
    (token_file := tmp_path / "token").write_text(old)
    (new_ca := tmp_path / "new_ca").write_bytes(authority.cert_pem.bytes())
    (old_cert := tmp_path / "cert").write_bytes(secret.files["cert"])
    (old_key := tmp_path / "key").write_bytes(secret.files["key"])
    done, calls = threading.Event(), []
    with client(token_file=token_file) as kv, ThreadPoolExecutor(3) as threads:
        loads = [threads.submit(load, worker) for worker in range(3)]
        try:
            after_more_calls()

            secret.tokens["tenants"]["ann"] = [old, new]
            secret.save(ca=secret.files["ca"] + new_ca.read_bytes())
            until(lambda: tenant_of(new) and "reloaded the certificates" in served.log)
            token_file.write_text(f"{new}\n")
            secret.save(**pair_from(authority))
            until(lambda: tenant_of(new, tls_ca=new_ca) and new in str(kv._target.metadata))
            after_more_calls()

            secret.tokens["tenants"]["ann"] = new
            secret.save(ca=new_ca.read_bytes())
            until(lambda: not (tenant_of(old) or tenant_of(new, tls_cert=old_cert, tls_key=old_key)))
            after_more_calls()
        finally:
            done.set()
        for one in loads:
            one.result()


def test_tenants_come_and_go_and_none_gets_anothers_cache(served, secret, client, tenant_of):
    def save(**tenants):
        reloads = served.log.count("reloaded the tokens")
        secret.tokens["tenants"] = tenants
        secret.save()
        os.kill(served.process.pid, signal.SIGHUP)
        until(lambda: served.log.count("reloaded the tokens") > reloads)
        until(lambda: all(tenant_of(token) == name for name, token in tenants.items()))

    def cached(token):
        with client(token) as kv:
            return kv.generate(prompt(2, 200), 1).cached.total

    ann, bob, cat = secret.tokens["tenants"]["ann"], token_hex(16), token_hex(16)
    assert cached(ann) == 0
    save(bob=bob, ann=ann)
    assert [cached(ann), cached(bob), cached(bob)] == [192, 0, 192]

    with client(bob) as kv, ThreadPoolExecutor() as threads:
        for _ in range(2):
            kv.admit([1], 4095, ttl=300)
        reading = threads.submit(kv.generate, prompt(3, 40), 100)  # it waits behind the leases
        until(lambda: served.client.status().waiting)
        save(cat=cat, ann=ann)
        with pytest.raises(Denied, match="removed"):
            reading.result(30)
    served.wait_idle()  # its leases have ended too
    assert not tenant_of(bob) and [cached(cat), cached(ann)] == [0, 192]
    save(ann=ann, bob=cat)  # a name and a token that have both been used before
    assert [cached(cat), cached(ann)] == [0, 192]


def test_broken_files_leave_the_old_ones_in_force_and_say_so(served, secret, tenant_of):
    key = secret.files["key"]
    secret.save(tokens=b"", key=pair_from(secret.authority)["key"])
    until(lambda: served.metric("faults", part="file") == 2)
    causes = {fault.name: fault.cause for fault in served.client.status().faults}
    assert "is not the private key" in causes["certificates"] and "operator: TOKEN" in causes["tokens"]
    assert served.log.count("stays in force") == 2
    assert tenant_of(secret.tokens["operator"]) == "operator" and tenant_of(token_hex(16)) is None
    secret.save(key=key)
    os.kill(served.process.pid, signal.SIGHUP)
    until(lambda: not served.client.status().faults)

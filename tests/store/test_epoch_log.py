"""The epochs that services share, in a folder and in SeaweedFS."""

from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from kvtide.core.protocol.store import WHOLE_CACHE, Proposal, SharedKeys
from kvtide.memory.store import epoch_log
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.epoch_log import EpochLog
from kvtide.memory.vectors import checksum


def seed(serial):
    return SharedKeys(0, {WHOLE_CACHE: serial}, b"", {})


def salt(bits):
    return {("ann", 0xFFFF, bits): 1}


def test_the_first_seed_secret_and_model_key_are_everyones(url):
    logs = [EpochLog(ObjectStore(url)) for _ in range(4)]
    assert logs[0].sync(Proposal()) is None
    proposals = [Proposal(seed(100 + at), {}, b"secret %d" % at, {b"weights": b"key %d" % at}) for at in range(4)]
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(EpochLog.sync, logs, proposals)
    assert others == [first] * 3
    winner = first.epochs[WHOLE_CACHE] - 100
    assert (first.secret, first.model_keys) == (b"secret %d" % winner, {b"weights": b"key %d" % winner})


def test_no_invalidation_is_lost_among_writers_and_old_tables_are_deleted(url, monkeypatch):
    monkeypatch.setattr(epoch_log, "KEPT", 8)

    def invalidate(writer):
        log = EpochLog(ObjectStore(url))
        for bits in range(8 * writer, 8 * writer + 8):
            epochs = log.sync(Proposal(seed(1), salt(bits))).epochs
            assert epochs["ann", 0xFFFF, bits] == max(epochs.values())

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(invalidate, range(3)))
    epochs = EpochLog(ObjectStore(url)).sync(Proposal()).epochs
    assert epochs.keys() == {WHOLE_CACHE, *(place for bits in range(24) for place in salt(bits))}
    assert epochs[WHOLE_CACHE] == 1
    assert len(list(ObjectStore(url).names("epochs"))) == 8


def test_a_writer_that_pauses_until_its_number_has_been_used_and_deleted_writes_again(tmp_path, monkeypatch):
    monkeypatch.setattr(epoch_log, "KEPT", 2)
    bucket, other = ObjectStore(tmp_path.as_uri()), EpochLog(ObjectStore(tmp_path.as_uri()))
    other.sync(Proposal(seed(1)))

    def put_late(*arguments, **options):
        del bucket.put
        for bits in range(1, 5):
            other.sync(Proposal(None, salt(bits)))
        bucket.put(*arguments, **options)

    bucket.put = put_late
    EpochLog(bucket).sync(Proposal(None, salt(0)))
    assert len(other.sync(Proposal()).epochs) == 6


@pytest.mark.parametrize("harm", ["emptied", "rolled back", "truncated", "swapped"])
def test_epochs_that_may_have_lost_an_invalidation_invalidate_everything(url, harm):
    bucket = ObjectStore(url)
    one, two = EpochLog(bucket), EpochLog(bucket)
    one.sync(Proposal(seed(1), {}, b"secret"))
    before = one.sync(Proposal(None, salt(0)))
    assert two.sync(Proposal()) == before
    first, last = sorted(bucket.names("epochs"))
    if harm in ("emptied", "rolled back"):
        for name in [last, first] if harm == "emptied" else [last]:
            bucket.delete(name)
    else:
        bucket.put(last, bucket.get(last)[:-1] if harm == "truncated" else bucket.get(first))
    mended = one.sync(Proposal())
    assert mended.epochs[WHOLE_CACHE] > max(before.epochs.values()) and mended.secret == b"secret"
    assert two.sync(Proposal()).epochs[WHOLE_CACHE] >= mended.epochs[WHOLE_CACHE]
    assert one.sync(Proposal()) == two.sync(Proposal())


def test_epochs_of_a_later_format_are_left_alone(tmp_path):
    bucket, name, body = ObjectStore(tmp_path.as_uri()), "epochs/000000000001", msgpack.packb([2, "unknown"])
    bucket.put(name, checksum(name.encode(), memoryview(body)) + body)
    with pytest.raises(OSError, match="newer kvtide"):
        EpochLog(bucket).sync(Proposal(seed(1)))
    assert list(bucket.names("epochs")) == [name]


def test_a_folder_that_has_gone_is_a_failure_and_is_not_made_again(tmp_path):
    bucket = ObjectStore((tmp_path / "a store").as_uri())
    bucket.make_folder()
    EpochLog(bucket).sync(Proposal(seed(1), {}, b"secret"))
    assert (tmp_path / "a store" / "kvtide").stat().st_mode & 0o777 == 0o700
    (tmp_path / "a store").rename(tmp_path / "away")
    with pytest.raises(OSError, match="a store is missing"):
        EpochLog(bucket).sync(Proposal(seed(2), salt(0)))
    assert not (tmp_path / "a store").exists()

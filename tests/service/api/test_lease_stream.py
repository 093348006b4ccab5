"""The leases of `AsyncClient`, which share one stream, behave as unary calls do."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from kvtide_service import AsyncClient, Cancelled, DeadlineExceeded, InvalidRequest, NotFound
from serving import prompt, until

POOL = 4096


@pytest.fixture
def run(secured, secrets):
    def run(test, **access):
        async def main():
            async with AsyncClient(secured.address, **secrets.access("ann") | access) as kv:
                return await test(kv)

        return asyncio.run(main())

    return run


@pytest.fixture
def open_states(secured):
    """Waits until the service's open requests and leases are in these states."""

    def states():
        return sorted(one.state for one in secured.client.list_requests().requests)

    return lambda *expected: asyncio.to_thread(until, lambda: states() == list(expected))


@asynccontextmanager
async def full_pools(kv):
    leases = [await kv.admit([1], POOL - 1, ttl=120) for _ in range(2)]
    yield
    await asyncio.gather(*map(kv.release, leases))


def test_many_callers_each_get_their_own_answer_and_a_bad_call_fails_alone(run):
    async def one(kv, number):
        lease = await kv.admit(prompt(number, 20), 4, request_id=f"{number}-", session=str(number))
        assert lease.request_id.startswith(f"{number}-") and lease.session == str(number)
        with pytest.raises(InvalidRequest, match="ttl_s"):
            await kv.admit([1], 1, ttl=10**6)
        assert (await kv.renew(lease)).id == lease.id
        assert await kv.release(lease) is None
        with pytest.raises(NotFound):
            await kv.renew(lease)

    async def test(kv):
        too_long = asyncio.create_task(kv.admit([1] * (2 << 20), 1))
        await asyncio.gather(*(one(kv, number) for number in range(100)))
        with pytest.raises(InvalidRequest, match="far longer"):
            await too_long
        assert len(kv._lease_streams) == 1

    run(test)


def test_an_admit_that_times_out_or_is_cancelled_leaves_the_queue(run, open_states):
    async def test(kv):
        async with full_pools(kv):
            for timeout in 0, 0.05:
                with pytest.raises(DeadlineExceeded):
                    await kv.admit([1], 9, timeout=timeout)
            waiting = asyncio.create_task(kv.admit([1], 9))
            await open_states("leased", "leased", "waiting")
            waiting.cancel()
            await open_states("leased", "leased")

    run(test)


def test_a_lease_that_is_granted_as_its_caller_gives_up_is_released(run, secured, open_states):
    async def test(kv):
        await kv.release(await kv.admit([1], 1))
        for turns in range(12):  # the cancel comes before the answer is read, while it is, and after
            admitting = asyncio.create_task(kv.admit([1], 1, ttl=300))
            while not secured.client.list_requests(state="leased").total:
                await asyncio.sleep(0)
            for _ in range(turns):
                await asyncio.sleep(0)
            if not admitting.cancel():
                await kv.release(admitting.result())
            await open_states()

    run(test)


def test_closing_a_client_ends_its_waits_and_keeps_its_leases(run, client_of, open_states):
    async def test(kv):
        leases = [await kv.admit([1], POOL - 1, ttl=120) for _ in range(2)]
        waiting = asyncio.create_task(kv.admit([1], 9))
        await open_states("leased", "leased", "waiting")
        await kv.close()
        with pytest.raises(Cancelled, match="closed"):
            await waiting
        await open_states("leased", "leased")
        return leases

    ann = client_of("ann")
    for lease in run(test):
        ann.release(ann.renew(lease))


def test_new_calls_use_a_new_token_while_those_that_wait_go_on(run, secrets, open_states, tmp_path):
    async def test(kv):
        leases = [await kv.admit([1], POOL - 1, ttl=120) for _ in range(2)]
        waiting = asyncio.create_task(kv.admit([1], 9))
        await open_states("leased", "leased", "waiting")
        use_token(kv, "bob")
        with pytest.raises(NotFound):
            await kv.renew(leases[0])
        use_token(kv, "ann")
        await asyncio.gather(*map(kv.release, leases))
        await kv.release(await waiting)
        await asyncio.wait_for(asyncio.gather(*(old.reader for old in kv._lease_streams[:-1])), 30)

    def use_token(kv, tenant):
        file.write_text(secrets.tokens[tenant])
        kv._target._metadata.refresh(at_once=True)

    (file := tmp_path / "token").write_text(secrets.tokens["ann"])
    run(test, token=None, token_file=file)

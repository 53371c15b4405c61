"""Services and clients in asyncio."""

import asyncio

import numpy as np
import pytest

import spinwire

ECHO, REFUSE, CRASH, SLOW, UNKNOWN = (spinwire.Procedure(1, 1, method) for method in range(5))


def service_at(address, fabric):
    service = spinwire.Service(address, "secret", fabric=fabric)

    @service.handler(ECHO)
    async def echo(request):
        await asyncio.sleep(0)
        return request

    @service.handler(REFUSE)
    async def refuse(request):
        raise spinwire.CallError(code=7)

    @service.handler(CRASH)
    async def crash(request):
        return "text is no buffer"

    @service.handler(SLOW)
    async def slow(request):
        await asyncio.sleep(0.3)

    return service


@pytest.mark.parametrize("fabric", ["shm", "udp"])
def test_calls_are_answered_failed_and_cancelled(fabric, caplog):
    async def main():
        async with service_at("127.0.0.1:0", fabric) as service:
            client = spinwire.Client(service.address, "secret", fabric=fabric)
            requests = [np.full(size, size % 251, "u1") for size in [*range(300), 3 << 20]]
            replies = await asyncio.gather(*(client.call(ECHO, request) for request in requests))
            assert replies == [request.tobytes() for request in requests]
            for procedure, code, may_have_run in [
                (REFUSE, 7, True),
                (CRASH, None, True),
                (UNKNOWN, None, False),
            ]:
                with pytest.raises(spinwire.CallError) as raised:
                    await client.call(procedure)
                assert (raised.value.code, raised.value.may_have_run) == (code, may_have_run)
            with pytest.raises(spinwire.CallError, match="deadline"):
                await client.call(SLOW, timeout=0.01)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.call(SLOW), 0.01)
            last = asyncio.create_task(client.call(SLOW))
            await asyncio.sleep(0.1)
        assert await last == b""

        async with service_at(service.address, fabric), client:
            assert await client.call(ECHO, b"again", idempotent=True) == b"again"
        with pytest.raises(spinwire.ClosedError):
            await client.call(ECHO)

    asyncio.run(asyncio.wait_for(main(), 60))
    assert len(caplog.records) == 1 and "not str" in caplog.text

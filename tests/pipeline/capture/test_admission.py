import asyncio
import random

from inferlog.pipeline.capture.admission import Admission


def test_a_burst_stays_near_the_budget_and_keeps_its_order_though_some_callers_leave():
    chance, admission, order, peaks = random.Random(1), Admission(1000), [], []

    async def pause():
        for _ in range(chance.randrange(5)):
            await asyncio.sleep(0)

    async def call(number):
        async with admission.admitted() as measured:
            order.append(number)
            await pause()
            measured(200)
            peaks.append(admission.used)
            await pause()

    async def burst():
        tasks = [asyncio.create_task(call(number)) for number in range(300)]
        for task in tasks[::3]:
            await pause()
            task.cancel()
        await asyncio.wait_for(asyncio.wait(tasks), 20)

    asyncio.run(burst())
    assert order == sorted(order) and len(order) >= 200
    assert 800 <= max(peaks) <= 1250 and admission.used == 0


def test_callers_that_never_send_their_requests_hold_up_others_only_for_a_while(monkeypatch):
    monkeypatch.setattr("inferlog.pipeline.capture.admission._GUESS_SECONDS", 0.01)
    admission, stalled = Admission(1000), []

    async def stall():
        async with admission.admitted():
            stalled.append(True)
            await asyncio.Event().wait()

    async def run():
        tasks = [asyncio.create_task(stall()) for _ in range(10)]
        await asyncio.sleep(0)
        assert len(stalled) == 4
        async with asyncio.timeout(20), admission.admitted():
            assert len(stalled) == len(tasks)

    asyncio.run(run())

import asyncio

from stoker.control.reconcile.jobs import Jobs
from stoker.spec.errors import BadInput


def test_a_job_runs_once_and_its_outcome_stays_while_it_is_asked_for():
    async def scenario():
        done, runs = asyncio.Event(), []
        jobs = Jobs(done.set)

        async def work():
            runs.append(1)
            raise BadInput("no")

        assert jobs.poll("key", work) is None
        await done.wait()
        for _ in range(2):
            jobs.sweep()
            assert jobs.poll("key", work).error.message == "no"
        assert runs == [1]

    asyncio.run(scenario())


def test_a_job_that_nobody_asks_for_is_cancelled_unless_it_must_finish():
    async def scenario():
        jobs, gate, finished = Jobs(lambda: None), asyncio.Event(), []

        async def work(name):
            await gate.wait()
            finished.append(name)

        jobs.poll("probe", lambda: work("probe"))
        jobs.poll("launch", lambda: work("launch"), cancellable=False)
        await asyncio.sleep(0)
        jobs.sweep()
        jobs.sweep()
        gate.set()
        await jobs.close()
        assert finished == ["launch"]

    asyncio.run(scenario())

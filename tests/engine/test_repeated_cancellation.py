"""A run that is cancelled again while it winds down still waits for its tasks."""

import asyncio

from engine.rig import Trail
from forkpoint.graph import START, StateGraph


def test_no_task_outlives_a_run_that_is_cancelled_twice():
    async def main():
        started, cleaning, ended = asyncio.Barrier(3), asyncio.Barrier(3), []

        async def work(state):
            try:
                await started.wait()
                await asyncio.Event().wait()
            finally:
                try:
                    await cleaning.wait()
                    await asyncio.Event().wait()
                finally:
                    ended.append(True)

        builder = StateGraph(Trail).add_node("a", work).add_node("b", work)
        graph = builder.add_edge(START, "a").add_edge(START, "b").compile()
        run = asyncio.create_task(graph.ainvoke({}))
        for barrier in (started, cleaning):
            await barrier.wait()
            run.cancel()
        await asyncio.wait([run])
        assert (run.cancelled(), ended) == (True, [True, True])
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())

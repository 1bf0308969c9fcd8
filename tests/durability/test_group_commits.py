"""Async runs whose steps end together are committed together, and each keeps its own outcome."""

import asyncio
import threading

import pytest

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.errors import StorageError
from support.durability import chain, in_thread, says
from support.graphs import PATIENCE, thread

DONE = {"log": ["met", "last"]}


@pytest.fixture
def saver(tmp_path):
    with SqliteSaver(tmp_path / "app.db") as saver:
        yield saver


def start_together(saver, names, on_meeting=lambda: None):
    """A task for each thread. Their first steps end in the same iteration of the loop."""
    arrived, met = [], asyncio.Event()

    async def meet(state):
        arrived.append(state)
        if len(arrived) == len(names):
            on_meeting()
            asyncio.get_running_loop().call_soon(met.set)
        await met.wait()
        return {"log": ["met"]}

    graph = chain(saver, meet=meet, last=says("last"))
    return [asyncio.create_task(graph.ainvoke({"log": []}, thread(name))) for name in names]


async def outcomes(tasks):
    _, pending = await asyncio.wait(tasks, timeout=PATIENCE)
    assert not pending
    return await asyncio.gather(*tasks, return_exceptions=True)


def resumed(saver, name):
    return chain(saver, meet=says("met"), last=says("last")).invoke(None, thread(name))


def test_steps_that_end_together_share_a_transaction(saver, monkeypatch):
    sizes, commit_many = [], saver.store.commit_many

    def counted(commits):
        sizes.append(len(commits))
        return commit_many(commits)

    def count():
        monkeypatch.setattr(saver.store, "commit_many", counted)

    async def run():
        return await outcomes(start_together(saver, "abcdefgh", count))

    assert asyncio.run(run()) == [DONE] * 8
    assert sizes[0] == 8


def test_each_loop_has_groups_of_its_own(saver):
    async def run(prefix):
        return await outcomes(start_together(saver, [f"{prefix}{n}" for n in range(40)]))

    loops = [in_thread(asyncio.run, run(prefix)) for prefix in "ab"]
    assert [loop.result(PATIENCE) for loop in loops] == [[DONE] * 40] * 2


def test_a_cancelled_run_leaves_the_rest_of_its_group_alone(saver, monkeypatch):
    reached, opened, commit_many = threading.Event(), threading.Event(), saver.store.commit_many

    def held(commits):
        reached.set()
        assert opened.wait(PATIENCE)
        return commit_many(commits)

    def hold():
        monkeypatch.setattr(saver.store, "commit_many", held)

    async def run():
        tasks = start_together(saver, "abc", hold)
        assert await asyncio.to_thread(reached.wait, PATIENCE)
        tasks[0].cancel()
        asyncio.get_running_loop().call_soon(opened.set)
        return await outcomes(tasks)

    cancelled, *others = asyncio.run(run())
    assert isinstance(cancelled, asyncio.CancelledError)
    assert others == [DONE] * 2
    assert resumed(saver, "a") == DONE


def test_a_failed_transaction_fails_every_run_in_it(saver, monkeypatch):
    def full(commits):
        raise StorageError("The disk is full.")

    def fill():
        monkeypatch.setattr(saver.store, "commit_many", full)

    async def run():
        return await outcomes(start_together(saver, "abc", fill))

    assert [str(error) for error in asyncio.run(run())] == ["The disk is full."] * 3
    assert [resumed(saver, name) for name in "abc"] == [DONE] * 3


def test_closing_the_saver_ends_the_runs_that_wait_to_commit(saver):
    async def run():
        return await outcomes(start_together(saver, "abc", saver.close))

    assert [type(error) for error in asyncio.run(run())] == [StorageError] * 3

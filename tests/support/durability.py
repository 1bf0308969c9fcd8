"""Small graphs, watched stores and child processes for the durability tests."""

import multiprocessing
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from forkpoint.checkpoint.base import BaseCheckpointSaver, Span
from forkpoint.checkpoint.sqlite import SqliteStore
from support.graphs import PATIENCE, State, in_sequence

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "forkpoint.graph",
        "forkpoint.checkpoint.sqlite",
        "forkpoint.checkpoint.postgres",
        "forkpoint.langgraph",
        "langgraph.graph",
    ]
)


def says(word):
    return lambda state: {"log": [word]}


def chain(saver, schema=State, options=None, **nodes):
    return in_sequence(schema, nodes).compile(checkpointer=saver, **(options or {}))


def status_of(saver, thread_id="t"):
    return next(info.status for info in saver.list_threads() if info.thread_id == thread_id)


def records_of(store, thread_id="t"):
    spans = [Span(lane) for lane in store.lanes(thread_id)]
    return [record for found in store.read(thread_id, spans) for record in found]


def bytes_of(store, thread_id="t"):
    return sum(len(record.data) for record in records_of(store, thread_id))


class Gate:
    """A node that stays running until the test opens it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, state):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return {"log": ["gate"]}

    def wait(self):
        assert self.reached.wait(PATIENCE)


class PipeGate:
    """A gate whose process may be killed at it, which would wedge a multiprocessing.Event."""

    def __init__(self):
        self.ours, self.theirs = PROCESSES.Pipe()

    def __call__(self, state):
        self.theirs.send("reached")
        self.theirs.recv()
        return {"log": ["gate"]}

    def wait(self):
        assert self.ours.poll(PATIENCE)
        self.ours.recv()

    def open(self):
        self.ours.send("go")


def in_thread(function, *arguments):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Watched:
    """A store whose calls pass through `around(name, call, *arguments)`."""

    def __init__(self, store, around):
        self._store, self._around = store, around

    def __getattr__(self, name):
        member = getattr(self._store, name)
        if not callable(member):
            return member
        return lambda *arguments: self._around(name, member, *arguments)

    def commit_many(self, commits):
        return [self.commit(commit) for commit in commits]


def queueing(saver, **settings):
    """Another saver on the same store, and an event that is set once it is kept waiting."""
    refused, refusals = threading.Event(), []

    def around(name, call, *arguments):
        result = call(*arguments)
        if name == "acquire" and result.lease != arguments[1]:
            refusals.append(result)
            if len(refusals) > 1:  # The first refusal may end in a take-over.
                refused.set()
        return result

    return BaseCheckpointSaver(Watched(saver.store, around), **settings), refused


def open_store(location, **options):
    if str(location).startswith("postgresql://"):
        from forkpoint.checkpoint.postgres import PostgresStore

        return PostgresStore(location, **options)
    return SqliteStore(location, **options)


def open_at(location, **settings):
    return BaseCheckpointSaver(open_store(location), **settings)


@contextmanager
def child(target, *arguments):
    process = PROCESSES.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(target, *arguments):
    with child(target, *arguments) as process:
        process.join(PATIENCE)
        return process.exitcode

"""A process is killed inside an error handler, and in a step whose keys are of every kind."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest

from forkpoint.channels import DeltaChannel, EphemeralValue, Topic, UntrackedValue
from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.errors import NodeError
from forkpoint.graph import START, StateGraph
from support.durability import Watched, chain, exit_code, open_at, open_store
from support.graphs import CONFIG, State

pytestmark = pytest.mark.slow


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def payment(saver, diary, handler, is_nested):
    def charge(state):
        with Path(diary).open("a") as file:
            file.write("charged\n")
        raise ValueError("declined")

    builder = StateGraph(State).add_node(charge, error_handler=handler).add_edge(START, "charge")
    return chain(saver, inner=builder.compile()) if is_nested else builder.compile(saver)


def die_in_the_handler(location, diary, durability, is_nested):
    def slowly(name, call, *arguments):
        time.sleep(0.05 * (name == "commit"))  # A commit that is not waited for loses the race.
        return call(*arguments)

    saver = BaseCheckpointSaver(Watched(open_store(location), slowly))
    payment(saver, diary, die, is_nested).invoke({"log": []}, CONFIG, durability=durability)


@pytest.mark.parametrize(
    ("durability", "is_nested"), [("sync", False), ("async", False), ("async", True)]
)
def test_only_the_handler_runs_again(location, tmp_path, durability, is_nested):
    def refund(state, error: NodeError):
        return {"log": [repr(error.error)]}

    diary = tmp_path / "diary"
    assert exit_code(die_in_the_handler, location, diary, durability, is_nested) == -signal.SIGKILL
    with open_at(location) as saver:
        result = payment(saver, diary, refund, is_nested).invoke(None, CONFIG)
    assert (result["log"], diary.read_text()) == (["ValueError('declined')"], "charged\n")


class Kinds(TypedDict, total=False):
    client: Annotated[Any, UntrackedValue]
    hint: Annotated[str, EphemeralValue]
    news: Annotated[list, Topic(str)]
    total: Annotated[int, DeltaChannel(lambda old, updates: old + sum(updates))]
    seen: dict


def die_in_the_second_step(location):
    written = {"client": threading.Lock(), "hint": "h", "news": "n", "total": 2}
    chain(open_at(location), Kinds, a=lambda s: written, b=die).invoke({"total": 1}, CONFIG)


def test_every_kind_but_the_untracked_is_as_it_was(location):
    assert exit_code(die_in_the_second_step, location) == -signal.SIGKILL
    with open_at(location) as saver:
        graph = chain(saver, Kinds, a=lambda s: 1 / 0, b=lambda state: {"seen": state})
        result = graph.invoke(None, CONFIG)
    assert result == {"total": 3, "seen": {"hint": "h", "news": ["n"], "total": 3}}

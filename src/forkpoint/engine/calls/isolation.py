"""Keeps a trial of `backtest` or `why` from what no recording can stand in for."""

from __future__ import annotations

from typing import Any

from forkpoint.engine.calls.recorded_calls import CallSite, in_live_call
from forkpoint.engine.calls.tape import Tape
from forkpoint.storage.contract import ThreadStore


def _isolating_tape(site: CallSite | None) -> Tape | None:
    tapes = (each.tape for each in site.chain()) if site else ()
    return next((tape for tape in tapes if tape and tape.overlay), None)


def isolated_store(site: CallSite | None, store: Any) -> Any:
    """The long-term store for a graph that was compiled with `store`, and is run at `site`."""
    tape = _isolating_tape(site)
    return tape.overlay(store) if tape and tape.overlay else store


def check_own_thread(site: CallSite | None, store: ThreadStore, thread_id: object) -> None:
    """Refuse a graph that a trial's node runs on a thread of its own in a database."""
    if (tape := _isolating_tape(site)) and site and store.blocking and not in_live_call():
        tape.refuse(
            f"Node {site.node!r} runs a graph that would write to its own thread {thread_id!r}. "
            "Give that graph a MemorySaver in the app that is tried."
        )

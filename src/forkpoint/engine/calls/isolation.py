"""Keeps a trial away from real data that no recording covers, such as stores and other threads."""

from __future__ import annotations

from typing import Any

from forkpoint.engine.calls.recorded_calls import CallSite, in_live_call
from forkpoint.storage.contract import ThreadStore


def trial_overlay(site: CallSite | None) -> Any:
    """The overlay of the trial that a task belongs to, or None in a real run."""
    tapes = (each.tape for each in site.chain()) if site else ()
    return next((tape.overlay for tape in tapes if tape and tape.overlay), None)


def check_own_thread(site: CallSite | None, store: ThreadStore, thread_id: object) -> None:
    """Refuse a graph that an experiment's node runs on a thread of its own in a database."""
    tapes = (each.tape for each in site.chain()) if site else ()
    tape = next((tape for tape in tapes if tape and tape.is_isolated), None)
    if tape and site and store.blocking and not in_live_call():
        tape.refuse(
            f"Node {site.node!r} runs a graph that would write to its own thread {thread_id!r}. "
            "Give that graph a MemorySaver in the app that is tried."
        )

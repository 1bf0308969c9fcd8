"""Notices that a LangGraph graph ran or paused in a task, which it reports only to callbacks."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager

from forkpoint.engine.calls.recorded_calls import note_graph
from forkpoint.engine.frame import SCOPE_KEY, Scope
from forkpoint.engine.langgraph_values import lost_pause
from forkpoint.interop.langchain.call_sites import is_task_call, is_task_start, judge_task_call


class PauseWatcher(BaseCallbackHandler):
    """Notes a pause, in one call of the user's code, that nothing could resume."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = True
    ignore_retriever = ignore_agent = ignore_custom_event = True

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._thread_id = str(scope.frame.run.thread_id)

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        if is_task_call(run.get("name"), run.get("metadata")):
            judge_task_call(self._scope.call_site(), run["name"])
        elif is_task_start(run.get("tags")):
            note_graph()

    def on_interrupt(self, event: Any) -> None:
        if not _keeps_own_thread(self._thread_id):
            self._scope.refusal = lost_pause(repr(self._scope.name))


def _keeps_own_thread(task_thread_id: str) -> bool:
    """Whether the graph that is pausing has a checkpointer and was given a thread by its caller.

    Neither is in the event, and the run's metadata shows the task's thread in any case. So they
    are read from the arguments of the graph's `stream` call, which is further up the stack.
    """
    graph_class = sys.modules["langgraph.pregel"].Pregel
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name not in ("stream", "astream"):
            continue
        if isinstance(graph := frame.f_locals.get("self"), graph_class):
            given = (frame.f_locals.get("config") or {}).get("configurable", {})
            is_inherited = SCOPE_KEY in given and str(given.get("thread_id")) == task_thread_id
            return not is_inherited and not isinstance(graph.checkpointer, bool | None)
    return False


@cache
def _watcher_class(base: type) -> type[PauseWatcher]:
    """LangGraph tells only the subclasses of its own handler class."""
    return type("PauseWatcher", (PauseWatcher, base), {})


def watch(scope: Scope) -> None:
    """Put a watcher among the callbacks that whatever the task calls will inherit."""
    watcher = _watcher_class(sys.modules["langgraph.callbacks"].GraphCallbackHandler)(scope)
    callbacks = unwatched(scope.config["callbacks"])
    if isinstance(callbacks, BaseCallbackManager):
        callbacks.add_handler(watcher)
    else:
        callbacks = [*(callbacks or ()), watcher]
    scope.config["callbacks"] = callbacks


def unwatched(callbacks: Any) -> Any:
    """A copy without watchers. Each task has its own, and one is no reason to trace a subgraph."""
    if not isinstance(callbacks, BaseCallbackManager):
        return callbacks and [h for h in callbacks if not isinstance(h, PauseWatcher)]
    copy = callbacks.copy()
    for handler in callbacks.handlers:
        if isinstance(handler, PauseWatcher):
            copy.remove_handler(handler)
    return copy

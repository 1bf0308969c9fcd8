"""Finds the task that is making a model or tool call, on either engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config

from forkpoint.engine.calls.recorded_calls import CallSite, current_site


class SiteHandler(BaseCallbackHandler, ABC):
    """On LangGraph's engine, a run is found among the callbacks in its nodes' config."""

    @abstractmethod
    def site(self, config: RunnableConfig) -> CallSite | None: ...


def innermost_handler(config: RunnableConfig | None) -> SiteHandler | None:
    callbacks: Any = config.get("callbacks") if config else None
    handlers = getattr(callbacks, "handlers", callbacks) or ()
    return next((h for h in reversed(handlers) if isinstance(h, SiteHandler)), None)


def attached_site() -> CallSite | None:
    config = var_child_runnable_config.get()
    handler = innermost_handler(config)
    return handler.site(config) if handler and config else None


def find_site() -> CallSite | None:
    return current_site() or attached_site()

"""The one place that hooks into LangChain. It loads nothing that the program has not loaded."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from uuid import UUID

from forkpoint.engine.frame import Scope

_MODELS, _TOOLS = "langchain_core.language_models.chat_models", "langchain_core.tools.base"
_UNTRACED_RUN = UUID(int=0)


def before_call(scope: Scope) -> None:
    """Prepare the context of a call of the user's code. An earlier node may have made imports."""
    run = scope.frame.run
    if (scope.frame.options.records_calls and run.saver) or run.request.tape or run.outer_site:
        install()
    if (runnables := sys.modules.get("langchain_core.runnables.config")) is None:
        return
    manager = getattr(sys.modules.get("langchain_core.callbacks.manager"), "CallbackManager", None)
    if manager and scope.config["callbacks"] is None:
        # `dispatch_custom_event` raises outside a run, even if nobody is listening.
        scope.config["callbacks"] = manager([], parent_run_id=_UNTRACED_RUN)
    if "langgraph.callbacks" in sys.modules:
        from forkpoint.interop.langchain.langgraph_pauses import watch

        watch(scope)
    # Models and tools pick up callbacks and settings from here without being handed them.
    if (ambient := getattr(runnables, "var_child_runnable_config", None)) is not None:
        ambient.set(scope.config)  # It is missing while a parallel node imports the module.


@cache
def install() -> None:
    """Wrap the methods of models and tools for good: now, or as soon as they are imported."""
    sys.meta_path.insert(0, _ImportWatcher())
    for name in (_MODELS, _TOOLS):
        if name in sys.modules:
            import_module(name)  # Waits for another thread that is still importing it.
            _wrap(name)


def _wrap(module: str) -> None:
    if module == _MODELS:
        from forkpoint.interop.langchain.model_recording import wrap_models

        wrap_models()
    else:
        from forkpoint.interop.langchain.tool_recording import wrap_tools

        wrap_tools()


class _ImportWatcher:
    """A node may import a model and call it in the next line, with no turn for us in between."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in (_MODELS, _TOOLS):
            return None
        for finder in [f for f in sys.meta_path if not isinstance(f, _ImportWatcher)]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _WrappingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _WrappingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _wrap(module.__name__)

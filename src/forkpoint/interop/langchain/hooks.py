"""The one place that hooks into LangChain. It loads nothing that the program has not loaded."""

from __future__ import annotations

import sys
from functools import cache

from forkpoint.engine.frame import Scope


def before_call(scope: Scope) -> None:
    """Prepare the context of a call of the user's code. An earlier node may have made imports."""
    if (runnables := sys.modules.get("langchain_core.runnables.config")) is None:
        return
    if "langgraph.callbacks" in sys.modules:
        from forkpoint.interop.langchain.langgraph_pauses import watch

        watch(scope)
    # Models and tools pick up callbacks and settings from here without being handed them.
    runnables.var_child_runnable_config.set(scope.config)
    frame = scope.frame
    records = frame.options.records_calls and frame.run.saver is not None
    if (
        records or frame.run.request.tape
    ) and "langchain_core.language_models.chat_models" in sys.modules:
        install()


@cache
def install() -> None:
    """Wrap the methods of models and tools, for good. Outside a run they only pass a call on."""
    from forkpoint.interop.langchain.model_recording import wrap_models
    from forkpoint.interop.langchain.tool_recording import wrap_tools

    wrap_models()
    wrap_tools()

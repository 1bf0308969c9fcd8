"""The libraries that import LangGraph themselves, and so tie a program to its engine."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_KNOWN = [
    "ag_ui_langgraph",
    "copilotkit",
    "deepagents",
    "langgraph_api",
    "langgraph_bigtool",
    "langgraph_codeact",
    "langgraph_cua",
    "langgraph_reflection",
    "langgraph_supervisor",
    "langgraph_swarm",
    "langmem",
    "trustcall",
]
"""Recognised even where they are not installed."""

# The rest of `langchain` builds no graph, and neither did the agents of its 0.x releases.
_AGENTS = "langchain.agents"
_AGENT_NAMES = {"AgentState", "create_agent", "factory", "middleware", "structured_output"}


def installed_dependents(environments: Iterable[Path]) -> dict[str, str]:
    """By top-level module: the installed package that requires LangGraph, or one that does."""
    required: dict[str, set[str]] = {}
    found: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions(path=[*map(str, environments), *sys.path]):
        try:
            fields = package.metadata
            name = _normal(fields["Name"] or "")
        except (OSError, TypeError, ValueError):
            continue  # An installation that was cut short.
        lines = [r for r in fields.get_all("Requires-Dist") or () if not re.search(r";.*extra", r)]
        found.setdefault(name, package)
        required.setdefault(name, {_normal(re.split(r"[^\w.-]", line)[0]) for line in lines})
    required.pop("langchain", None)
    tied = {"langgraph"}
    while more := {name for name, needs in required.items() if needs & tied} - tied:
        tied |= more
    return {
        module: name
        for name in sorted(tied & found.keys())
        for module in _modules(found[name]) or [name.replace("-", "_")]
        if module != "langgraph"
    }


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _modules(package: metadata.Distribution) -> set[str]:
    files = [file for file in package.files or () if file.suffix == ".py"]
    return {name for file in files if (name := file.parts[0].removesuffix(".py")).isidentifier()}


def library_of(name: str, installed: dict[str, str]) -> str | None:
    """The library, if this imported name ties a program to LangGraph's engine."""
    top, *rest = name.split(".")
    if top == "langchain":
        is_agent = rest[:1] == ["agents"] and not _AGENT_NAMES.isdisjoint(rest[1:2])
        return _AGENTS if is_agent else None
    return installed.get(top) or (top.replace("_", "-") if top in _KNOWN else None)


def is_known(module: str) -> bool:
    return module in (*_KNOWN, "langchain", "langgraph")

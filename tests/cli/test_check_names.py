"""The gaps that `forkpoint check` knows, held against the installed LangGraph and our modules."""

import ast
import inspect
import sqlite3
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

import langgraph
import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from differential.both import chain
from differential.engines import OURS, REFERENCE
from forkpoint.cli.check import gaps, offered
from forkpoint.cli.check.offered import BUILDER, GRAPH, SAVER
from forkpoint.engine.application import RunArguments


def defined(tree):
    for node in tree.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, False
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = ast.unparse(node.target if hasattr(node, "target") else node.targets[0])
            is_plumbing = any(
                word in ast.unparse(node.value) for word in ("TypeVar(", "getLogger(")
            )
            if target.isidentifier() and not is_plumbing:
                yield target, True


@cache
def public_names():
    """Each public module's `__all__`, classes and functions. Without `__all__`, its values too."""
    names = set()
    for root in map(Path, langgraph.__path__):
        for file in root.rglob("*.py"):
            parts = [p for p in file.relative_to(root).with_suffix("").parts if p != "__init__"]
            if any(part.startswith("_") for part in parts) or "spec" in parts:
                continue
            tree = ast.parse(file.read_bytes())
            lists = [n for n in tree.body if ast.unparse(n).startswith("__all__ =")]
            listed = ast.literal_eval(lists[0].value) if lists else []
            own = [n for n, is_value in defined(tree) if n[0] != "_" and not (is_value and lists)]
            names.update(".".join([*parts, name]) for name in [*listed, *own])
    return sorted(names)


def value_of(package, name):
    module, _, member = name.rpartition(".")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return getattr(import_module(f"{package}.{module}"), member)


def test_every_public_name_is_offered_or_has_a_way_round():
    assert len(public_names()) > 300
    assert [n for n in public_names() if not offered.has_name(n) and not gaps.listed(n)] == []
    for name in filter(offered.has_name, public_names()):
        value_of("forkpoint", name)


def test_no_listed_name_is_offered_or_unknown_to_langgraph():
    assert list(filter(offered.has_name, gaps.NAMES)) == []
    known = [f"{name}." for name in (*public_names(), "utils")]
    assert [n for n in gaps.NAMES if not any(k.startswith(f"{n}.") for k in known)] == []


def objects(api):
    graph = chain(api, dict, ("a", lambda state: state))
    return {BUILDER: graph.builder, GRAPH: graph, SAVER: api.MemorySaver()}


def test_the_listed_attributes_are_those_that_we_lack():
    theirs, ours = objects(REFERENCE), objects(OURS)
    lacking = {
        f"{kind}.{name}"
        for kind, value in [*theirs.items(), (SAVER, SqliteSaver(sqlite3.connect(":memory:")))]
        for name in dir(value)
        if not name.startswith("_") and not hasattr(ours[kind], name)
    }
    plumbing = {f"{SAVER}.{name}" for name in ("is_setup", "jsonplus_serde", "lock", "stack")}
    plumbing.add(f"{SAVER}.from_conn_string")  # The savers that need it have it.
    assert sorted(lacking - plumbing) == sorted(gaps.ATTRIBUTES)


def functions():
    """Each function, class and method that both have."""
    for name in filter(offered.has_name, public_names()):
        pair = value_of("langgraph", name), value_of("forkpoint", name)
        is_called = name.endswith(("Saver", "ToolNode", "create_react_agent"))
        if is_called or name.split(".")[0] in ("func", "graph", "config"):
            yield name, *pair
    theirs, ours = objects(REFERENCE), objects(OURS)
    for kind, value in theirs.items():
        for name, method in inspect.getmembers(type(value), inspect.isfunction):
            if not name.startswith("_") and hasattr(ours[kind], name):
                yield f"{kind}.{name}", method, getattr(ours[kind], name)


def test_the_listed_arguments_are_those_that_we_lack():
    lacking = set()
    for name, theirs, ours in functions():
        if name.endswith(("CompiledStateGraph", "State", "BaseCheckpointSaver")):
            continue  # Programs do not construct these.
        if not (inspect.isroutine(ours) or inspect.isclass(ours)) or not callable(theirs):
            continue
        wanted, own = (
            inspect.signature(function).parameters.values() for function in (theirs, ours)
        )
        passed_on = [p.name for p in own if p.kind is p.VAR_KEYWORD and p.name != "unsupported"]
        for parameter in wanted:
            is_named = parameter.default is not parameter.empty and parameter.name[0] != "_"
            if not is_named or offered.takes(name, parameter.name):
                continue
            is_run = any("RunArguments" in str(p.annotation) for p in own)
            is_taken = parameter.name in RunArguments.__annotations__ if is_run else passed_on
            if not is_taken or parameter.name in gaps.ARGUMENTS:
                lacking.add((parameter.name, name))
    assert sorted(pair for pair in lacking if pair[0] not in gaps.ARGUMENTS) == []
    assert gaps.ARGUMENTS.keys() == {argument for argument, _ in lacking}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pregel.types.RetryPolicy", "from forkpoint.types"),
        ("graph.message.BaseMessage", "from langchain_core.messages"),
        ("checkpoint.redis.RedisSaver", "SQLite or PostgreSQL saver"),
        ("_internal._runnable.RunnableCallable", "private"),
        ("__main__.main", "private"),
        ("graph.graph.CompiledGraph", "not in LangGraph 1.3.6"),
    ],
)
def test_other_names_have_advice_too(name, advice):
    assert not offered.has_name(name)
    assert advice in gaps.way_round(name).advice

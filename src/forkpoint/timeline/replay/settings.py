"""The options of the debugger's runs, and the config and context that they run with."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import isroutine, signature
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from forkpoint.codec import Classes, Image, thaw
from forkpoint.engine.calls.tape import CallMatch, CallMode, CallPolicy
from forkpoint.engine.secrets import with_fields
from forkpoint.engine.stored_context import StoredContext
from forkpoint.graph import config_dict
from forkpoint.runtime import RunControl
from forkpoint.storage.fork_writer import ancestry
from forkpoint.storage.records import CONTEXT_KEY
from forkpoint.timeline.places import Place
from forkpoint.timeline.replay.branches import run_metadata

Progress = Callable[[tuple[str, ...], dict[str, Any]], None]
AnswerMode = Literal["same_state", "always", "never"]
Turns = Literal["one", "all"]


class RunSettings(TypedDict, total=False):
    """The keyword arguments of every `Timeline` call that runs nodes.

    Attributes:
        context: What nodes get as `runtime.context`. By default, the one that the original run
            stored. A dict of the fields that were left out of that one completes it.
        control: Lets another thread stop the run between two steps.
    """

    config: Mapping[str, Any] | None
    """Added to the scalars that the original run stored from its config."""
    context: Any
    progress: Progress | None
    """Gets the namespace and each event of the `debug` stream, possibly on other threads."""
    control: RunControl | None


class PolicySettings(TypedDict, total=False):
    """What the debugger may do with calls and questions.

    Attributes:
        models: "live" makes every model call. "recorded" reuses the result of an unchanged one.
            "offline" also raises `UnrecordedCallError` for any other.
        tools: The same for tools and `@task` calls.
        stubs: Functions that stand in for tools or tasks, by name. They get the same arguments.
        live: The names of tools, tasks or model classes that really run, whatever the mode.
        answers: When an equal question gets its recorded answer: "same_state" only while the
            state is what it was then, "always", or "never". The default is "same_state" if
            anything else is reused, and "never" if not.
        ignore: Regular expressions for text, such as the time, that does not tell two calls apart.
        match: "position" gives a changed call the next recording of its node and name.
    """

    models: CallMode | None
    tools: CallMode | None
    stubs: Mapping[str, Callable[..., Any]] | None
    live: Collection[str] | None
    answers: AnswerMode | None
    ignore: Sequence[str | re.Pattern[str]] | None
    match: CallMatch | None


class ReplaySettings(RunSettings, PolicySettings, total=False):
    """What a fork or a replay takes: the `RunSettings`, the `PolicySettings` and one more.

    Attributes:
        turns: "all" goes on through the thread's later inputs.
    """

    turns: Turns | None


class TrialSettings(PolicySettings, total=False):
    """What `backtest` and `why` take besides the `PolicySettings`, whose modes are "offline" here.

    While no tool may run, an equal question is enough for its answer to be reused.

    Attributes:
        config: Added to the scalars that the original run stored from its config.
        context: A context, or a function that makes one from a thread's id. By default, the one
            that the original run stored.
        allow_hosts: The hosts, as "name" or "name:port", that a node's own code may connect to.
    """

    config: Mapping[str, Any] | None
    context: Any
    allow_hosts: Collection[str] | None


class ReplayPolicy(NamedTuple):
    calls: CallPolicy
    answers: AnswerMode
    turns: Turns

    @classmethod
    def of(cls, settings: ReplaySettings, recorded: bool, offline: bool) -> ReplayPolicy:
        both: CallMode = "offline" if offline else "recorded" if recorded else "live"
        calls = CallPolicy(
            settings.get("models") or both,
            settings.get("tools") or both,
            settings.get("stubs") or {},
            settings.get("live") or (),
            settings.get("ignore") or (),
            settings.get("match") or "inputs",
        )
        turns = settings.get("turns") or "one"
        reuses = (calls.models, calls.tools) != ("live", "live")
        if not reuses and (calls.ignore or calls.match != "inputs" or calls.live):
            raise ValueError(
                "ignore, match and live have no effect while every call is live. "
                'Add models= or tools= as "recorded" or "offline".'
            )
        answers = settings.get("answers") or ("same_state" if reuses or turns == "all" else "never")
        for name, given, kind in (("answers", answers, AnswerMode), ("turns", turns, Turns)):
            if given not in get_args(kind):
                raise ValueError(f"{name} is one of {', '.join(get_args(kind))}, not {given!r}.")
        return cls(calls, answers, turns)


def check_settings(
    function: Callable[..., Any], settings: Mapping[str, Any], kind: type = ReplaySettings
) -> None:
    """A misspelt `offline` must not start a live run."""
    known = kind.__annotations__
    for name in settings:
        if name not in known:
            options = [
                p.name for p in signature(function).parameters.values() if p.default is not p.empty
            ]
            raise TypeError(
                f"{function.__name__}() has no argument {name!r}. "
                f"Its options are: {', '.join([*options, *known])}."
            )


def _stored_metadata(start: Place | str) -> dict[str, Image]:
    if isinstance(start, str):
        return {}
    reader = start.reader
    checkpoint = ancestry(reader, start.point)[0].checkpoint
    checkpoint = checkpoint._replace(metadata=run_metadata(reader, checkpoint))
    reader.values.fetch([checkpoint.metadata])
    return reader.whole_metadata(checkpoint)


def run_config(start: Place | str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The config of a run from a place, or with new input: what was stored, and then `given`."""
    stored = {key: image for key, image in _stored_metadata(start).items() if key != CONTEXT_KEY}
    config = config_dict.merge({"configurable": thaw(stored, None)}, given)
    thread_id = start if isinstance(start, str) else start.thread_id
    config["configurable"].update(thread_id=thread_id, checkpoint_id=None)
    return config


class RunContextChoice(NamedTuple):
    value: Any
    stored: StoredContext | None
    """Set if `value` stands in for the original run's context."""
    problem: str | None = None


def run_context(start: Place | str, given: Any, classes: Classes) -> RunContextChoice:
    stored = StoredContext.read(_stored_metadata(start).get(CONTEXT_KEY))
    if stored is None or isinstance(start, str):
        return RunContextChoice(given, None)
    missing = list(stored.left_out)
    completes = isinstance(given, dict) and bool(given) and given.keys() <= {*missing}
    if given is not None and not completes:
        return RunContextChoice(given, None)
    had = f"The original run of thread {start.thread_id!r} had a context"
    if stored.value is None:
        problem = (
            f"{had}, which was not stored, so nodes get None. Give context= (--context). "
            "With store_context=True on compile() or attach(), later runs store theirs."
        )
        return RunContextChoice(None, stored, problem)
    value = thaw(stored.value, classes, strict=True)
    if completes:
        value = value | given if isinstance(value, dict) else with_fields(value, given)
        missing = [path for path in missing if path not in given]
    if not missing:
        return RunContextChoice(value, stored)
    problem = f"{had} whose {', '.join(missing)} was not stored. Give it in context= (--context)."
    return RunContextChoice(value, stored, problem)


def context_from(source: Any, thread_id: str) -> Any:
    """The context that `--context module:name` stands for.

    Args:
        source: A context, or a function that makes one from the thread's id or from nothing.
        thread_id: The thread that is run.
    """
    if not isroutine(source):
        return source
    return source(thread_id) if signature(source).parameters else source()

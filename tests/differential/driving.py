"""One engine's side of a case: carries out an action, and reads back all that it left."""

import asyncio
import json
from dataclasses import dataclass, field

from differential.labels import Labels
from differential.programs import Program

RECURSION_LIMIT = 14


@dataclass
class Step:
    """An action made concrete. Checkpoints and questions are named alike on both sides."""

    action: dict
    do: str
    """input, continue, resume, command or update"""
    tag: str
    namespace: str = ""
    at: int | None = None
    node: str | None = None
    answered: list | None = None
    """The questions to answer by id. None stands for a plain answer."""
    bulk: list | None = None
    """For bulk_update_state: the nodes of each superstep. `node` is the very first."""


@dataclass
class View:
    result: object = None
    ran: list = field(default_factory=list)
    histories: dict = field(default_factory=dict)
    state: object = None
    nested: object = None
    stream: object = None


class Side:
    def __init__(self, api, case, patience):
        self._api, self._labels = api, Labels()
        self._program = Program(api, case, patience)
        self._graph = self._program.graph
        self._runner = asyncio.Runner() if self._program.is_async else None
        self._configs, self._questions = {}, {}
        # By default LangGraph saves in the background, and can store a join's later count. But it
        # crashes if it is told to save at once and a subgraph has no checkpointer.
        self._durability = None if "'checkpointer': False" in str(case) else "sync"

    def close(self):
        if self._runner:
            self._runner.close()

    def _call(self, method, *args, **options):
        """The result, as a list if it is iterated, or else the exception."""
        try:
            if self._runner:
                return self._runner.run(getattr(self._graph, f"a{method}")(*args, **options))
            return getattr(self._graph, method)(*args, **options)
        except Exception as error:
            return error

    def _collect(self, method, *args, **options):
        items = []

        async def gather():
            async for item in getattr(self._graph, f"a{method}")(*args, **options):
                items.append(item)

        try:
            if self._runner:
                self._runner.run(gather())
            else:
                for item in getattr(self._graph, method)(*args, **options):
                    items.append(item)
        except Exception as error:
            return items, error
        return items, None

    def perform(self, step):
        self._program.ran.clear()
        config = _config() if step.at is None else self._configs[step.namespace][step.at]
        config = {"configurable": dict(config["configurable"]), "recursion_limit": RECURSION_LIMIT}
        # The default depends on the machine, and a task that waits for a thread may never start.
        config["max_concurrency"] = 64
        action, chunks = step.action, None
        if step.bulk:
            result = self._call("bulk_update_state", config, self._supersteps(step))
        elif step.do == "update":
            values = None if action.get("empty") else _values(step)
            result = self._call("update_state", config, values, as_node=step.node)
        else:
            options = {"version": "v2" if action.get("v2") else "v1"}
            options["durability"] = self._durability
            if modes := action.get("stream"):
                options["stream_mode"] = modes if len(modes) > 1 else modes[0]
                options["subgraphs"] = action.get("subgraphs", False)
                chunks, result = self._collect("stream", self._input(step), config, **options)
            else:
                result = self._call("invoke", self._input(step), config, **options)
        view = self._read()
        view.result = self._labels.plain(result)
        if chunks is not None:
            view.stream = [self._chunk(chunk, action) for chunk in chunks]
        return view

    def _supersteps(self, step):
        supersteps = [
            [
                self._api.StateUpdate(_values(step, f".{i}.{j}"), node)
                for j, node in enumerate(nodes)
            ]
            for i, nodes in enumerate(step.bulk)
        ]
        if step.action.get("empty"):
            supersteps[0][0] = self._api.StateUpdate(None, step.node)
        return supersteps

    def _input(self, step):
        command = self._api.Command
        if step.do == "input":
            return _values(step)
        if step.do == "command":
            return command(update=_values(step), goto=step.node or ())
        if step.do == "resume" and step.answered is None:
            return command(resume=step.tag)
        if step.do == "resume":
            ids = [self._questions[question] for question in step.answered]
            return command(resume={id: f"{step.tag}.{n}" for n, id in enumerate(ids)})
        return None

    def _chunk(self, chunk, action):
        if action.get("v2"):
            rest = dict(chunk)
            namespace, mode, data = rest.pop("ns"), rest.pop("type"), rest.pop("data")
        else:
            modes, nested, rest = action["stream"], action.get("subgraphs"), {}
            parts = chunk if nested or len(modes) > 1 else (chunk,)
            namespace, data = parts[0] if nested else (), parts[-1]
            mode = parts[-2] if len(modes) > 1 else modes[0]
        return self._labels.plain({"ns": namespace, "mode": mode, "data": data, **rest})

    def _read(self):
        labels, view, found = self._labels, View(ran=sorted(self._program.ran)), {}
        waiting = {""} | self._program.namespaces
        while waiting:
            # Outer ones first, since a namespace is labelled by the tasks that lead to it.
            namespace = min(waiting, key=lambda name: (name.count(":"), labels.text(name)))
            history, error = self._collect("get_state_history", _config(namespace))
            history.reverse()
            found[namespace] = error or history
            if history and history[0].config["configurable"]["checkpoint_ns"] != namespace:
                # A task's config also leads to a subgraph with a memory, under another name.
                found[namespace] = []
                waiting.add(history[0].config["configurable"]["checkpoint_ns"])
            else:
                labels.learn(namespace, history)
            tasks = [task for snapshot in history for task in snapshot.tasks]
            waiting |= {task.state["configurable"]["checkpoint_ns"] for task in tasks if task.state}
            waiting -= set(found)
        for namespace, history in found.items():
            if history:
                view.histories[labels.text(namespace)] = labels.plain(history)
            if isinstance(history, list):
                self._remember(labels.text(namespace), history)
        state = self._call("get_state", _config())
        view.state = labels.plain(state)
        if any(task.state for task in getattr(state, "tasks", ())):
            view.nested = labels.plain(self._call("get_state", _config(), subgraphs=True))
        return view

    def _remember(self, namespace, history):
        self._configs[namespace] = [snapshot.config for snapshot in history]
        for snapshot in history:
            for question in snapshot.interrupts:
                self._questions[question.value, self._labels.text(question.id)] = question.id


def _values(step, suffix=""):
    tag = step.tag + suffix
    return {"log": [tag], **dict.fromkeys(step.action.get("writes", ()), tag)}


def _config(namespace=""):
    where = {"checkpoint_ns": namespace} if namespace else {}
    return {"configurable": {"thread_id": "t", **where}}


def sort_key(value):
    return json.dumps(value, sort_keys=True)

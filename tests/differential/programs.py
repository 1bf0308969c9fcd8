"""Builds a generated graph on one engine. What a node does depends only on what it is given."""

import zlib
from collections import Counter
from typing import Annotated, TypedDict

from differential.pacing import Turnstile


def _recent(old, new):
    # Bounded, because a subgraph returns the parent's items too and so doubles the list.
    return (old + new)[-16:]


def _recent_of_all(old, updates):
    return _recent(old, updates)


def _schema(api, keys, is_inner):
    kinds = {
        "any": Annotated[str, api.AnyValue],
        "brief": Annotated[str, api.EphemeralValue(str, guard=False)],
        "delta": Annotated[list, api.DeltaChannel(_recent_of_all, snapshot_frequency=3)],
        "loose": Annotated[str, api.UntrackedValue(str, guard=False)],
        "news": Annotated[list, api.Topic(str)],
        "once": Annotated[str, api.EphemeralValue],
        "single": Annotated[str, api.LastValue],
        "sum": Annotated[str, api.BinaryOperatorAggregate(str, _recent)],
        "topic": Annotated[list, api.Topic(str, accumulate=True)],
    }
    # A subgraph returns what it was given too, which would make these two grow without end.
    chosen = {key: kinds[key] for key in keys if not (is_inner and key in ("delta", "topic"))}
    fields = {"log": Annotated[list, _recent], "own" if is_inner else "last": str, **chosen}
    return TypedDict("Inner" if is_inner else "Outer", fields, total=False)


def _digest(state):
    return f"{zlib.crc32(repr(sorted(state.items())).encode()) % 4096:03x}"


class Program:
    def __init__(self, api, case, patience):
        self.api, self.is_async = api, case.get("async", False)
        self.ran, self.namespaces = [], set()
        self._attempts, self._turnstile = Counter(), Turnstile(patience)
        self._retry = api.RetryPolicy(initial_interval=0, max_attempts=2, jitter=False)
        self._keys = case.get("keys", ())
        self.graph = self._compile(case["graph"], None)

    def _compile(self, spec, outer):
        api, nodes = self.api, spec["nodes"]
        builder = api.StateGraph(_schema(api, self._keys, outer is not None))
        for name, node in nodes.items():
            options = {"defer": node.get("defer", False)}
            if node.get("retry"):
                options["retry_policy"] = self._retry
            if "handler" in node:
                options["error_handler"] = self._handler(name, node["handler"], nodes)
            builder.add_node(name, self._node(name, node, nodes, outer), **options)
        for name, node in {api.START: spec["start"], **nodes}.items():
            for target in dict.fromkeys(node.get("edges", ())):
                if target in nodes:
                    builder.add_edge(name, target)
            if node.get("route") or "back" in node:
                builder.add_conditional_edges(name, self._router(name, node, nodes))
        for target, sources in spec.get("joins", {}).items():
            if sources and {target, *sources} <= set(nodes):
                builder.add_edge(sources, target)
        names = {*nodes, *(f"__error_handler__{n}" for n in nodes if "handler" in nodes[n])}
        return builder.compile(
            checkpointer=api.MemorySaver() if outer is None else spec.get("checkpointer"),
            interrupt_before=[name for name in spec.get("before", ()) if name in names],
            interrupt_after=[name for name in spec.get("after", ()) if name in names],
        )

    def _targets(self, tag, targets, nodes):
        loose = {"loose": tag} if "loose" in self._keys else {}
        return [
            self.api.Send(target[5:], {"log": [f"{tag}>{index}"], **loose})
            if " " in target
            else target
            for index, target in enumerate(targets)
            if target.removeprefix("send ") in nodes
        ]

    def _router(self, name, node, nodes):
        def route(state):
            digest = _digest(state)
            chosen = self._targets(f"{name}?{digest}", node.get("route", ()), nodes)
            if node.get("picky") and int(digest, 16) % 3 == 0:
                chosen = chosen[1:]
            visits = sum(entry.startswith(f"{name}.") for entry in state["log"])
            if node.get("back") in nodes and visits < 2:
                chosen.append(node["back"])
            return chosen or self.api.END

        async def aroute(state):
            return route(state)

        return aroute if self.is_async else route

    def _handler(self, name, spec, nodes):
        def handle(state):
            self.ran.append(f"handler of {name}.{_digest(state)}")
            if self._attempts[tag := f"{name}!"] < spec.get("fails", 0):
                self._attempts[tag] += 1
                raise ConnectionError(tag)
            update = {"log": [f"{name}!handled"]}
            goto = self._targets(name, spec.get("goto", ()), nodes)
            return self.api.Command(update=update, goto=goto) if goto else update

        async def ahandle(state):
            return handle(state)

        return ahandle if self.is_async else handle

    def _node(self, name, node, nodes, outer):
        child = self._compile(node["child"], nodes) if "child" in node else None
        if child and node.get("use", "node") == "node":
            return child
        calls = [self._task(f"{name}_{i}", call) for i, call in enumerate(node.get("calls", ()))]

        def body(state):
            tag = f"{name}.{_digest(state)}"
            entries = yield from self._work(tag, node, calls)
            for number in range((2 if node["use"] == "twice" else 1) if child else 0):
                result = yield "child", {"log": [f"{tag}/{number}"]}
                entries.append(f"{name}<{_digest(result)}")
            return (yield from self._result(tag, entries, node, nodes, outer))

        return self._function(body, child)

    def _task(self, name, spec):
        def body(tag):
            return "+".join((yield from self._work(f"{name}.{tag}", spec, ())))

        function = self._function(body, None)
        function.__name__ = name
        retry = self._retry if spec.get("retry") else None
        return self.api.task(retry_policy=retry)(function)

    def _work(self, tag, node, calls):
        metadata = self.api.get_config()["metadata"]
        self.namespaces.add(metadata["langgraph_checkpoint_ns"].rpartition("|")[0])
        self.ran.append(f"{tag} at step {metadata['langgraph_step']}")
        self._turnstile.moves += 1
        entries = [tag]
        if node.get("custom"):
            self.api.get_stream_writer()(tag)
        for call in calls:
            entries.append((yield "call", call(tag)))
        for number in range(node.get("asks", 0)):
            entries.append(f"={self.api.interrupt(f'{tag} asks {number}')}")
        if self._attempts[tag] < node.get("fails", 0):
            self._attempts[tag] += 1
            yield "turn", tag
            raise ConnectionError(tag)
        return entries

    def _result(self, tag, entries, node, nodes, outer):
        api = self.api
        update = {"log": api.Overwrite(entries) if node.get("overwrite") else entries}
        if outer and node.get("parent") in outer:
            yield "turn", tag
            return api.Command(graph=api.Command.PARENT, update=update, goto=node["parent"])
        if node.get("plain"):
            update["last" if outer is None else "own"] = tag
        update |= dict.fromkeys(node.get("writes", ()), tag)
        update = None if node.get("silent") else update
        goto = self._targets(tag, node.get("goto", ()), nodes)
        return api.Command(update=update, goto=goto) if goto else update

    def _function(self, body, child):
        """Both engines find a subgraph by the variables that a node's function names."""
        turnstile = self._turnstile

        def run(state):
            return _drive(body(state), turnstile, child)

        async def arun(state):
            return await _adrive(body(state), turnstile, child)

        return arun if self.is_async else run


def _drive(steps, turnstile, child):
    reply = None
    while True:
        try:
            need, argument = steps.send(reply)
        except StopIteration as end:
            return end.value
        if need == "call":
            reply = argument.result()
        else:
            reply = turnstile.wait(argument) if need == "turn" else child.invoke(argument)


async def _adrive(steps, turnstile, child):
    reply = None
    while True:
        try:
            need, argument = steps.send(reply)
        except StopIteration as end:
            return end.value
        if need == "call":
            reply = await argument
        else:
            reply = await (turnstile.await_turn if need == "turn" else child.ainvoke)(argument)

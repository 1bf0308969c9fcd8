"""From a seed to a case: a graph and what to do with it, as plain data.

Any key or list item may be left out and the rest still means something, which is what lets the
shrinker work without knowing the format.
"""

import random

_MODES = ["values", "updates", "tasks", "checkpoints", "debug", "custom"]
_FEATURES = {
    "asks": 0.55, "fails": 0.3, "child": 0.45, "calls": 0.2, "send": 0.35, "goto": 0.35,
    "route": 0.5, "fan": 0.55, "join": 0.3, "defer": 0.2, "cycle": 0.3, "breaks": 0.25,
    "overwrite": 0.15, "plain": 0.3, "handler": 0.35, "parent": 0.35,
}  # fmt: skip
_EXTRAS = {"channels": 0.5, "bulk": 0.4, "handler breaks": 0.5, "handler fails": 0.5}
_KEYS = ["any", "brief", "delta", "loose", "news", "once", "single", "sum", "topic"]


def generate(seed):
    rng = random.Random(seed)
    # A few features a case: with all of them at once, nearly every run ends at its first step.
    features = {name for name, share in _FEATURES.items() if rng.random() < share}
    dice = _Dice(rng, features)
    case = {
        "async": rng.random() < 0.4,
        "graph": _graph(dice, "", []),
        "actions": [_run(rng, "input"), *(_action(dice) for _ in range(rng.randint(2, 6)))],
    }
    # These are drawn last, so that adding one leaves the rest of each seed's case as it is.
    extras = _Dice(rng, {name for name, share in _EXTRAS.items() if rng.random() < share})
    keys = rng.sample(_KEYS, rng.randint(1, 3)) if extras.roll("channels", 1) else []
    _extend_graph(extras, case["graph"], keys)
    for action in case["actions"]:
        _extend_action(extras, action, keys)
    return {**case, "keys": keys} if keys else case


def _extend_graph(dice, graph, keys):
    for name, node in graph["nodes"].items():
        if written := [key for key in keys if dice.roll("channels", 0.45)]:
            node["writes"] = written
        if "handler" in node and dice.roll("handler fails", 0.6):
            node["handler"]["fails"] = 1
        if "handler" in node and dice.roll("handler breaks", 0.7):
            side = dice.rng.choice(["before", "after", "after"])
            graph.setdefault(side, []).append(f"__error_handler__{name}")
        if "child" in node:
            _extend_graph(dice, node["child"], keys)


def _extend_action(dice, action, keys):
    rng = dice.rng
    if written := [key for key in keys if dice.roll("channels", 0.3)]:
        action["writes"] = written
    if action["do"] != "update" or not dice.roll("bulk", 0.8):
        return
    if isinstance(action.setdefault("as", rng.randrange(8)), int) and rng.random() < 0.7:
        action["beside"] = [rng.randrange(8) for _ in range(rng.randint(1, 2))]
    if rng.random() < 0.5:
        later = [[rng.randrange(8) for _ in range(rng.randint(1, 2))], ["__input__"]]
        action["then"] = rng.choices(later, [4, 1], k=rng.randint(1, 2))


class _Dice:
    def __init__(self, rng, features):
        self.rng, self.features = rng, features

    def roll(self, feature, chance):
        return feature in self.features and self.rng.random() < chance


def _graph(dice, prefix, exits):
    rng = dice.rng
    names = [prefix + letter for letter in rng.sample("abcdE", rng.randint(1, 3 if prefix else 5))]
    nodes = {name: _node(dice, name, names[i + 1 :], exits) for i, name in enumerate(names)}
    graph = {"start": {}, "nodes": nodes}
    for index, name in enumerate(names):
        sources = [graph["start"], *(nodes[earlier] for earlier in names[:index])]
        if index > 1 and dice.roll("join", 0.5):
            graph.setdefault("joins", {})[name] = rng.sample(names[:index], 2)
            continue
        _link(dice, rng.choice(sources) if dice.roll("fan", 0.6) else sources[-1], name, graph)
        if dice.roll("fan", 0.2):
            _link(dice, rng.choice(sources), name, graph)
    for index, name in enumerate(names):
        if dice.roll("cycle", 0.3):
            nodes[name]["back"] = rng.choice(names[: index + 1])
    for side in ("before", "after"):
        if dice.roll("breaks", 0.5):
            graph[side] = [rng.choice(names)]
    kind = rng.choice([None, None, None, None, True, False]) if prefix else None
    # Beside a stateless subgraph LangGraph must save in the background, which races with joins.
    if kind or (kind is False and "join" not in dice.features):
        graph["checkpointer"] = kind
    return graph


def _link(dice, source, name, graph):
    # Parallel calls of a subgraph with a memory would race for its one namespace.
    sends = dice.roll("send", 0.4) and not _remembers(graph["nodes"][name])
    targets = [f"send {name}"] * dice.rng.randint(1, 2) if sends else [name]
    if source is not graph["start"] and source.get("use") != "node" and dice.roll("goto", 0.5):
        source.setdefault("goto", []).extend(targets)
    elif sends or dice.roll("route", 0.4):
        source.setdefault("route", []).extend(targets)
        if source is not graph["start"] and dice.rng.random() < 0.3:
            source["picky"] = True
    else:
        source.setdefault("edges", []).append(name)


def _remembers(node):
    child = node.get("child", {})
    return child.get("checkpointer") or any(map(_remembers, child.get("nodes", {}).values()))


def _node(dice, name, later, exits):
    rng, node = dice.rng, {}
    if dice.roll("defer", 0.3):
        node["defer"] = True
    if len(name) < 3 and dice.roll("child", 0.4 if len(name) == 1 else 0.25):
        node["child"] = _graph(dice, name, later)
        node["use"] = rng.choice(["node", "node", "node", "call", "call", "twice"])
        if node["use"] == "node":
            return node
    if dice.roll("asks", 0.4):
        node["asks"] = rng.choice([1, 1, 1, 2])
    if dice.roll("fails", 0.3):
        node["fails"] = rng.choice([1, 1, 2])
        if rng.random() < 0.35:
            node["retry"] = True
        if dice.roll("handler", 0.7):
            node["handler"] = {"goto": [rng.choice(later)]} if later and rng.random() < 0.5 else {}
    if dice.roll("calls", 0.4):
        node["calls"] = [_call(dice) for _ in range(rng.randint(1, 2))]
    if exits and dice.roll("parent", 0.3):
        node["parent"] = rng.choice(exits)
    for feature, chance in (("overwrite", 0.25), ("plain", 0.4)):
        if dice.roll(feature, chance):
            node[feature] = True
    for flag, chance in (("silent", 0.07), ("custom", 0.25)):
        if rng.random() < chance:
            node[flag] = True
    return node


def _call(dice):
    if dice.roll("asks", 0.25):
        return {"asks": 1}
    if dice.roll("fails", 0.25):
        return {"fails": 1, "retry": dice.rng.random() < 0.5}
    return {}


def _action(dice):
    rng = dice.rng
    kinds = {"proceed": 10, "input": 1.5, "continue": 1, "replay": 3, "branch": 1, "update": 4}
    kinds |= {"resume": 0.5, "command": 0.5}
    kind = rng.choices(list(kinds), list(kinds.values()))[0]
    action = {"do": kind} if kind == "update" else _run(rng, kind)
    if kind in ("replay", "branch") or (kind in ("update", "resume") and rng.random() < 0.45):
        action["at"] = rng.randrange(12)
    if kind in ("replay", "update", "resume") and dice.roll("child", 0.4):
        action["inside"] = rng.randrange(6)
    if kind == "update":
        if rng.random() < 0.55:
            action["as"] = rng.choice([*range(8), "__end__", "__copy__", "__start__"])
        if action.get("as") in ("__end__", "__copy__") or rng.random() < 0.1:
            action["empty"] = True
    if kind in ("proceed", "resume"):
        action["answer"] = rng.choice(["fit", "fit", "fit", "all", "one", "plain"])
    if kind == "command" and rng.random() < 0.5:
        action["goto"] = rng.randrange(5)
    return action


def _run(rng, kind):
    action = {"do": kind}
    if rng.random() < 0.6:
        action["stream"] = rng.sample(_MODES, rng.choice([1, 1, 2, 3]))
        if rng.random() < 0.5:
            action["subgraphs"] = True
    if rng.random() < 0.25:
        action["v2"] = True
    return action

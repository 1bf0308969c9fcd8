"""Runs a case on both engines, action by action, up to the first difference."""

import logging
import re
import warnings
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from differential import intended
from differential.driving import Side, Step, View, sort_key
from differential.engines import OURS, REFERENCE
from differential.labels import differences
from differential.situations import Situation, graph_at


@dataclass
class Verdict:
    compared: int = 0
    excused: Counter = field(default_factory=Counter)
    ended_by: str | None = None
    found: list = field(default_factory=list)
    story: list = field(default_factory=list)

    @property
    def outcome(self):
        if self.found:
            path = self.found[0][0]
            # Without the indexes and the namespace, so that like differences are counted together.
            parts = [path[0], *(part for part in path[2:] if isinstance(part, str))]
            return f"DIFFERENT after {self.story[-1][0].do}: {'.'.join(parts[:4])}"
        return f"same until {self.ended_by}" if self.ended_by else "same"


def judge(case):
    """A busy machine can upset the order of failures, so a difference is tried again, slowly."""
    verdict = compare(case, patience=1)
    return compare(case, patience=8) if verdict.found else verdict


@contextmanager
def _quietly():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def compare(case, patience):
    verdict, before, shared = Verdict(), View(), []
    with (
        _quietly(),
        closing(Side(REFERENCE, case, patience)) as reference,
        closing(Side(OURS, case, patience)) as ours,
    ):
        for number, action in enumerate(case["actions"]):
            step = _concrete(case, action, f"{action['do']}{number}", before, shared)
            situation = Situation(case, step, before, verdict.story)
            if rule := next((rule for rule in intended.AVOIDED if situation.meets(rule)), None):
                verdict.excused[rule.__name__] += 1
                continue
            situation.after, mine = reference.perform(step), ours.perform(step)
            verdict.story.append((step, situation.after, mine))
            verdict.compared += 1
            _examine(verdict, situation, mine)
            if verdict.found or verdict.ended_by:
                break
            before = situation.after
            shared = sorted(name for name in before.histories if name and name in mine.histories)
    return verdict


def _examine(verdict, situation, mine):
    pair = [_copy(vars(view)) for view in (situation.after, mine)]
    for rule in intended.ADJUSTED:
        if pair[0] != pair[1] and rule(situation, *pair):
            verdict.excused[rule.__name__] += 1
    for view in pair:
        if view["stream"] and situation.is_parallel:
            view["stream"] = _without_races(view["stream"])
    if pair[0] != pair[1] and (rules := [rule for rule in intended.FINAL if situation.meets(rule)]):
        verdict.ended_by = rules[0].__name__
        verdict.excused.update(rule.__name__ for rule in rules)
        pair = [
            {
                part: value
                for part, value in _in_brief(view).items()
                if all(part in intended.FINAL[rule] for rule in rules)
            }
            for view in pair
        ]
    verdict.found = list(differences(*pair))


def _in_brief(view):
    """What can still be compared when steps and checkpoints are numbered differently."""
    state = view["state"] if isinstance(view["state"], dict) else {}
    return {
        "result": re.sub(r"<question \d+>|<id>", "", sort_key(view["result"])),
        "work": sorted(entry.partition(" at step")[0] for entry in view["ran"]),
        "values": state.get("values"),
        "next": state.get("next"),
    }


def _copy(value):
    if isinstance(value, dict):
        copy = {key: _copy(item) for key, item in value.items()}
        # Parallel questions are listed in the order in which their tasks happened to end.
        for key in copy.keys() & {"__interrupt__", "interrupts"}:
            copy[key] = type(copy[key])(sorted(copy[key], key=lambda asked: asked["value"]))
        return copy
    return type(value)(map(_copy, value)) if isinstance(value, list | tuple) else value


def _without_races(chunks):
    """Namespaces interleave freely, and so do the tasks between two ends of a step."""
    lanes = {}
    for chunk in chunks:
        # Parallel subgraphs that store nothing have no ids to tell them apart by.
        anonymous = any("<id>" in part for part in chunk["ns"])
        runs = lanes.setdefault("|".join(chunk["ns"]), [[]])
        if _ends_step(chunk) and not anonymous:
            runs += [[chunk], []]
        else:
            runs[-1].append(chunk)
    return {
        lane: [chunk for run in runs for chunk in sorted(run, key=sort_key)]
        for lane, runs in lanes.items()
    }


def _ends_step(chunk):
    if chunk["mode"] == "values":
        return not (chunk.get("interrupts") or "__interrupt__" in chunk["data"])
    if chunk["mode"] == "debug":
        return chunk["data"]["type"] == "checkpoint"
    return chunk["mode"] == "checkpoints"


def _concrete(case, action, tag, view, inner):
    step = Step(action, action["do"], tag)
    if "inside" in action and inner:
        step.namespace = inner[-1 - action["inside"] % len(inner)]
    history = view.histories.get(step.namespace, [])
    if history and ("at" in action or step.namespace):
        step.at = len(history) - 1 - action.get("at", 0) % len(history)
    snapshot = view.state if step.at is None else history[step.at]
    asked = sorted((q["value"], q["id"]) for q in snapshot["interrupts"]) if snapshot else []
    if step.do == "proceed":
        pending = snapshot and snapshot["next"]
        step.do = "resume" if asked else "continue" if pending else "input"
    step.do = {"replay": "continue", "branch": "input"}.get(step.do, step.do)
    style = action.get("answer", "fit")
    if step.do == "resume" and asked and style != "plain" and (style != "fit" or len(asked) > 1):
        step.answered = asked[-1:] if style == "one" else asked
    names = list(graph_at(case, step.namespace)["nodes"])

    def named(node):
        return names[node % len(names)] if isinstance(node, int) else node

    step.node = named(action.get("as", action.get("goto")))
    if step.node and (action.get("beside") or action.get("then")):
        supersteps = [[step.node, *action.get("beside", ())], *action.get("then", ())]
        step.bulk = [list(map(named, nodes)) for nodes in supersteps if nodes]
    return step

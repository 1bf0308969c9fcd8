"""The facts about an action that the list of intended differences may ask for."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from differential.driving import Step, View


def graph_at(case, namespace):
    graph = case["graph"]
    for part in filter(None, namespace.split("|")):
        if not part.isdecimal():
            graph = graph["nodes"][part.partition(":")[0]]["child"]
    return graph


def graphs(graph):
    yield graph
    for node in graph["nodes"].values():
        if "child" in node:
            yield from graphs(node["child"])


def _is_sent(task):
    return task["path"][0] == "__pregel_push"


def _can_fork(graph):
    def ways(node):
        lists = (node.get(key, ()) for key in ("edges", "route", "goto"))
        return sum(map(len, lists)) + ("back" in node) + ("child" in node)

    return "joins" in graph or any(ways(n) > 1 for n in (graph["start"], *graph["nodes"].values()))


@dataclass
class Situation:
    """Everything here is as LangGraph reports it, so no fault of ours can excuse itself."""

    case: dict
    step: Step
    before: View
    story: list
    after: View | None = None

    def meets(self, rule):
        """A bulk update meets a rule if an update as any of its first nodes would."""
        nodes = self.step.bulk[0][1:] if self.step.bulk else ()
        others = (replace(self, step=replace(self.step, node=node)) for node in nodes)
        return rule(self) or any(map(rule, others))

    @property
    def target(self):
        """The checkpoint that the action starts from, as history shows it."""
        history = self.before.histories.get(self.step.namespace)
        return history and history[-1 if self.step.at is None else self.step.at]

    @property
    def at_head(self):
        return not self.target or self.target is self.before.histories[self.step.namespace][-1]

    @property
    def previous(self):
        """The checkpoint whose tasks led to the target."""
        snapshot = self.target
        while snapshot and snapshot["metadata"]["source"] != "loop":
            snapshot = self._parent(snapshot, self.step.namespace)
        return snapshot and self._parent(snapshot, self.step.namespace)

    def _parent(self, snapshot, namespace):
        link = snapshot["parent_config"]
        return link and next(
            other
            for other in self.before.histories[namespace]
            if other["config"]["configurable"]["checkpoint_id"]
            == link["configurable"]["checkpoint_id"]
        )

    def raised(self, name):
        return self.after.result == f"raised {name}"

    @property
    def updates_head(self):
        return self.step.do == "update" and self.target and self.at_head

    @property
    def replays_subgraph(self):
        return self.step.namespace and self.step.do == "continue"

    @property
    def at_subgraph_start(self):
        """Nothing comes before the target in its node, so to restart it is to replay it."""
        step = self.step
        if "|" in step.namespace or ":" not in step.namespace:
            return False
        caller = self.nodes[step.namespace.partition(":")[0]]
        is_first = not (caller.get("asks") or caller.get("calls") or caller["child"].get("before"))
        remembers = any(graph.get("checkpointer") for graph in graphs(caller["child"]))
        return is_first and step.at <= 1 and not remembers

    @property
    def in_the_past(self):
        """A subgraph's newest checkpoint is past too, once its parent has moved on."""
        if not self.step.namespace or not self.at_head:
            return not self.at_head
        newest = self.before.state["config"]["configurable"]["checkpoint_id"]
        return self.target["metadata"]["parents"].get("") != newest

    @property
    def at_an_old_pause(self):
        return self.in_the_past and self.target["interrupts"]

    @property
    def _snapshots(self):
        return [s for h in self.after.histories.values() if isinstance(h, list) for s in h]

    @property
    def sent_task_ids(self):
        return {task["id"] for s in self._snapshots for task in s["tasks"] if _is_sent(task)}

    @property
    def deferred_beside_sends(self):
        def is_deferred(task):
            return not _is_sent(task) and self.nodes.get(task["name"], {}).get("defer")

        steps = [snapshot["tasks"] for snapshot in self._snapshots]
        stored = any(any(map(is_deferred, t)) and any(map(_is_sent, t)) for t in steps)
        # A stateless subgraph leaves no history to look at, so its shape has to do.
        return stored or any("'defer'" in str(g) and "'send " in str(g) for g in self._stateless)

    @property
    def _stateless(self):
        return [g for g in graphs(self.case["graph"]) if g.get("checkpointer") is False]

    @property
    def stateless_asked_again(self):
        inside = {name for top in self._stateless for g in graphs(top) for name in g["nodes"]}
        asked = self.target["interrupts"] if self.target else ()
        return any(re.split("[._]", question["value"])[0] in inside for question in asked)

    @property
    def answers_one_of_several_nested(self):
        askers = [value.partition(".")[0] for value, _ in self.step.answered if value.endswith("0")]
        nested = any(len(value.partition(".")[0]) > 1 for value, _ in self.step.answered)
        twice = any(len(name) > 1 and self.nodes.get(name, {}).get("asks") == 2 for name in askers)
        return twice or (nested and self._was_answered_here)

    @property
    def lists_an_answered_question(self):
        if not (self.target and isinstance(self.after.state, dict)):
            return False
        inner = list(graphs(self.case["graph"]))[1:]
        listed = [q for q in self.target["interrupts"] if q in self.after.state["interrupts"]]
        answered = [q for q in listed if (q["value"], q["id"]) in (self.step.answered or [])]
        was_answered = answered if self.step.answered else len(listed) == 1
        return was_answered and any(g.get("before") or g.get("after") for g in inner)

    @property
    def handled_in_an_unfinished_step(self):
        handled = {e[11:].partition(".")[0] for e in self.after.ran if e.startswith("handler of")}
        newest = [h[-1] for h in self.after.histories.values() if isinstance(h, list)]
        return any(t["name"] in handled and t["error"] for s in newest for t in s["tasks"])

    @property
    def updated_between_questions(self):
        """An update stands between the target and a task that was waiting for a second answer."""
        history = self.before.histories
        edited = [
            (ns, h[-1]) for ns, h in history.items() if h[-1]["metadata"]["source"] == "update"
        ]
        for namespace, newest in [(self.step.namespace, self.target), *edited]:
            snapshot = newest
            while snapshot and snapshot["metadata"]["source"] == "update":
                snapshot = self._parent(snapshot, namespace)
                if snapshot and any(map(self._is_later_question, snapshot["interrupts"])):
                    return True
        return False

    def _is_later_question(self, question):
        name = question["value"].partition(".")[0]
        node = self.nodes.get(name.partition("_")[0], {})
        calls_asked = sum(call.get("asks", 0) for call in node.get("calls", ()))
        return (
            question["value"].endswith("1") or calls_asked + node.get("asks", 0) > 1 <= calls_asked
        )

    @property
    def ends_at_a_breakpoint(self):
        for namespace, history in self.after.histories.items():
            graph, ran = graph_at(self.case, namespace), history[-2]["next"] if history[1:] else ()
            if {*history[-1]["next"]} & {*graph.get("before", ())} or {*ran} & {
                *graph.get("after", ())
            }:
                return True
        return False

    @property
    def replays_an_answered_edit(self):
        if self.step.do != "continue" or self.step.at is None or not self.at_head:
            return False
        return self._was_answered_here and self.target["metadata"]["source"] in ("update", "fork")

    @property
    def waits_for_a_second_answer(self):
        if not self.target or self.step.at is not None or not self._was_answered_here:
            return False
        names = {re.split("[._]", entry)[0] for entry in self.after.ran}
        asked = any("'asks'" in str(self.nodes.get(name)) for name in names)
        return asked and not self.raised("ConnectionError")

    @property
    def _was_answered_here(self):
        here = self.before.state["config"]
        return any(s.do == "resume" and v.state["config"] == here for s, v, _ in self.story[:-1])

    @property
    def displaces_a_waiting_node(self):
        joins = graph_at(self.case, self.step.namespace).get("joins", {})
        due = self.target["next"] if self.target else ()
        deferred = any(self.nodes.get(name, {}).get("defer") for name in due)
        return (deferred and self.step.node) or (self.step.node in due and self.step.node in joins)

    @property
    def can_have_a_waiting_node(self):
        graph = graph_at(self.case, self.step.namespace)
        return graph.get("joins") or any(node.get("defer") for node in graph["nodes"].values())

    @property
    def may_load_untracked(self):
        """The run goes on from an input checkpoint, or from an update that led to Sends."""

        def has_input(snapshot):
            is_edit = snapshot["metadata"]["source"] in ("update", "fork")
            sends = is_edit and any(map(_is_sent, snapshot["tasks"]))
            return sends or "__start__" in snapshot["next"]

        inner = [history[-1] for name, history in self.before.histories.items() if name]
        return any(map(has_input, filter(None, [self.target, *inner])))

    @property
    def follows_an_unfinished_node(self):
        ran = self.previous["tasks"] if self.previous else ()
        if any(task["error"] and "handler" in self.nodes.get(task["name"], {}) for task in ran):
            return True
        cleared = any(step.node == "__end__" for step, _, _ in self.story[:-1])
        later_input = self.target and self.target["metadata"]["source"] == "input" and self.previous
        return cleared or later_input

    @property
    def updated_a_paused_subgraph(self):
        views = [View(), *(view for _, view, _ in self.story)]
        for (step, _, _), before in zip(self.story, views, strict=False):
            paused = step.do == "update" and before.state and before.state["interrupts"]
            if paused and (step.namespace or self.has_memory):
                return True
        return False

    @property
    def routes_async_after_a_parent_command(self):
        routed = [node for node in self.nodes.values() if "route" in node or "back" in node]
        return self.case.get("async") and any("'parent'" in str(n.get("child")) for n in routed)

    @property
    def a_call_asks(self):
        return any(c.get("asks") for node in self.nodes.values() for c in node.get("calls", ()))

    @property
    def restarts_a_caller_of_a_memory(self):
        """A node starts again, on a resume or a retry, and does something before the call."""
        ran = {entry.partition(".")[0] for entry in self.after.ran}
        for node in (self.nodes.get(name, {}) for name in ran):
            remembers = "child" in node and any(
                g.get("checkpointer") for g in graphs(node["child"])
            )
            stops = any(
                part.get("asks") or part.get("fails") for part in (node, *node.get("calls", ()))
            )
            if remembers and stops:
                return True
        return False

    @property
    def has_begun(self):
        return any(task["interrupts"] or task["error"] for task in self.target["tasks"])

    def _origin(self, *sources):
        """The target, or the checkpoint that it was made from by edits of these kinds."""
        snapshot = self.target
        while snapshot and snapshot["metadata"]["source"] in sources:
            snapshot = self._parent(snapshot, self.step.namespace)
        return snapshot

    @property
    def began_before_an_update(self):
        origin = self._origin("update")
        return origin and origin is not self.target and origin["interrupts"]

    @property
    def edits_an_input(self):
        origin = self._origin("update", "fork")
        if not origin or origin is self.target or origin["metadata"]["source"] != "input":
            return False
        return not self.previous or len({*self.previous["next"]}) == 1

    def _written(self, namespace):
        """The checkpoints that the action added."""
        history = self.after.histories.get(namespace)
        known = len(self.before.histories.get(namespace, ()))
        return history[known:] if isinstance(history, list) else []

    @property
    def resume_forked_a_subgraph(self):
        if self.step.do != "resume" or not self.step.namespace or self.in_the_past:
            return False
        return any(s["metadata"]["source"] == "fork" for s in self._written(self.step.namespace))

    @property
    def depends_on_stored_questions(self):
        return self.step.answered or self._was_answered_here

    @property
    def retry_opened_a_namespace(self):
        """A node that has a retry policy got a namespace for a call that it does not make."""
        for namespace in self.after.histories.keys() - self.before.histories.keys():
            *outer, number = namespace.split("|")
            if number.isdecimal():
                node = self.nodes[outer[-1].partition(":")[0]]
                if node.get("retry") and int(number) >= (2 if node["use"] == "twice" else 1):
                    return True
        return False

    @property
    def skipped_a_call_of_a_memory(self):
        """A memory stands at an earlier call, and its pending caller added nothing to it."""
        heads = {name: history[-1] for name, history in self.before.histories.items()}
        ids = {head["config"]["configurable"]["checkpoint_id"] for head in heads.values()}
        due = {name for head in heads.values() for name in head["next"]}

        def is_current(snapshot):
            return {*snapshot["metadata"]["parents"].values()} <= ids

        for namespace, head in heads.items():
            if namespace and ":" not in namespace and not is_current(head):
                caller = namespace.removesuffix("|1").rpartition("|")[2]
                if caller in due and not any(map(is_current, self._written(namespace))):
                    return True
        return False

    @property
    def retried_beside_a_failure(self):
        """The finished tasks of a failed step that waited for their turn to fail, and went on."""
        newest = [h[-1]["tasks"] for h in self.after.histories.values() if isinstance(h, list)]
        failed = [task for tasks in newest if any(t["error"] for t in tasks) for task in tasks]
        done = [task for task in failed if task["result"] is not None]
        return [task for task in done if "'retry'" in str(self.nodes.get(task["name"]))]

    def was_cancelled(self, namespace):
        cancelled = {
            f"{task['name']}:{task['id']}"
            for snapshot in self._snapshots
            for task in snapshot["tasks"]
            if task["error"] == "CancelledError()"
        }
        return self.raised("ConnectionError") and cancelled.intersection(namespace)

    @property
    def has_finished_tasks(self):
        return any(task["result"] is not None for task in self.target["tasks"])

    def stayed(self, head):
        return self.target and isinstance(head, dict) and head["config"] == self.target["config"]

    @property
    def answered_then_failed(self):
        """The newest resume ended in a failure, and its question is still listed."""
        for step, view, _ in reversed(self.story):
            if view.state["config"] != self.before.state["config"]:
                return False
            if step.do == "resume" and str(view.result).startswith("raised"):
                return True
        return False

    @property
    def has_memory(self):
        return any(graph.get("checkpointer") for graph in graphs(self.case["graph"]))

    @property
    def left_the_newest_line(self):
        def branched(step):
            return step.at is not None and (step.do != "continue" or step is not self.step)

        return any(branched(step) for step, _, _ in self.story)

    @property
    def retried_callers(self):
        names = {entry.partition(".")[0] for entry in self.after.ran}
        needed = {"retry", "fails", "calls"}
        return {name for name in names if needed <= self.nodes.get(name, {}).keys()}

    @property
    def has_parallel_parent_commands(self):
        steps = Counter(
            entry.rpartition(" ")[2]
            for entry in self.after.ran
            if "parent" in self.nodes.get(entry.partition(".")[0], {})
        )
        return any(count > 1 for count in steps.values())

    def is_under_stateless(self, namespace):
        outer = [self.nodes.get(part.partition(":")[0], {}) for part in namespace.split("|")[:-1]]
        return any(node.get("child", {}).get("checkpointer") is False for node in outer)

    @property
    def follows_sends(self):
        tasks = self.previous["tasks"] if self.previous else ()
        return any(map(_is_sent, tasks))

    @property
    def has_pending_goto(self):
        targets = set()
        for task in self.previous["tasks"] if self.previous else ():
            node = self.nodes.get(task["name"], {})
            inner = node["child"]["nodes"].values() if "child" in node else ()
            targets.update(node.get("goto", ()), node.get("handler", {}).get("goto", ()))
            targets.update(child["parent"] for child in inner if "parent" in child)
        return any(target.removeprefix("send ") in self.target["next"] for target in targets)

    @property
    def nodes(self):
        return {n: node for g in graphs(self.case["graph"]) for n, node in g["nodes"].items()}

    @property
    def is_parallel(self):
        return any(len(snapshot["tasks"]) > 1 for snapshot in self._snapshots) or any(
            _can_fork(inner) for graph in self._stateless for inner in graphs(graph)
        )

"""Builds one program on both libraries: LangGraph writes the source, and forkpoint reads it."""

import importlib
import sqlite3
from contextlib import closing
from types import SimpleNamespace

from forkpoint.migrate import import_threads
from support.graphs import CONFIG, State
from support.servers import sql


def library(name):
    names = {}
    for module in ("prebuilt", "graph", "types", "func"):  # The first has a module `interrupt`.
        names |= vars(importlib.import_module(f"{name}.{module}"))
    api = SimpleNamespace(**names, name=name, ran=[], is_broken=True)

    def logging(label):
        def node(state):
            api.ran.append(label)
            return {"log": [label]}

        return node

    def asking(*questions):
        return lambda state: {"log": [api.interrupt(question) for question in questions]}

    def fragile(state):
        if api.is_broken:
            raise ValueError("no stock")
        return {"log": ["mended"]}

    def chain(schema=State, /, **nodes):
        builder, previous = api.StateGraph(schema), api.START
        for label, node in nodes.items():
            builder.add_node(label, node or logging(label)).add_edge(previous, label)
            previous = label
        return builder

    api.logging, api.asking, api.fragile, api.chain = logging, asking, fragile, chain
    return api


class Move:
    """A LangGraph database, and forkpoint's saver on that same database."""

    def __init__(self, location, their_saver, our_saver):
        self.location, self.their_saver, self.saver = location, their_saver, our_saver
        self.theirs, self.ours = library("langgraph"), library("forkpoint")

    def graphs(self, program):
        return program(self.theirs, self.their_saver), program(self.ours, self.saver)

    def run(self, **options):
        return import_threads(self.location, self.saver, **options)

    def bring(self, **options):
        report = self.run(**options)
        assert not report.refused, report.refused
        return report

    def sql(self, statement):
        if self.location.startswith("postgres"):
            return sql(self.location, statement)
        with closing(sqlite3.connect(self.location)) as connection, connection:
            return connection.execute(statement).fetchall()

    @property
    def writes_table(self):
        return "checkpoint_writes" if self.location.startswith("postgres") else "writes"

    def namespaces(self):
        return sorted(row[0] for row in self.sql("SELECT DISTINCT checkpoint_ns FROM checkpoints"))


def history(graph, namespace="", order=sorted):
    """`order` is for `next`, which follows the order of the nodes only when given the app."""
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": namespace}}
    return [
        {
            "id": snapshot.config["configurable"]["checkpoint_id"],
            "parent": (snapshot.parent_config or {}).get("configurable", {}).get("checkpoint_id"),
            "values": snapshot.values,
            "next": order(snapshot.next),
            "created_at": snapshot.created_at,
            "metadata": {k: v for k, v in snapshot.metadata.items() if "delta" not in k},
        }
        for snapshot in graph.get_state_history(config)
    ]


def questions(graph):
    return sorted((q.id, q.value) for q in graph.get_state(CONFIG).interrupts)


def outcome(result):
    """Questions that are asked after the import have ids of forkpoint's own."""
    if isinstance(result, dict) and "__interrupt__" in result:
        return {**result, "__interrupt__": [question.value for question in result["__interrupt__"]]}
    return result

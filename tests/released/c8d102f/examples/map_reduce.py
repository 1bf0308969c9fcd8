"""Count the words of several documents in parallel, and add the counts up."""

import operator
from collections import Counter
from typing import Annotated, TypedDict

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, StateGraph
from forkpoint.types import Send


class Corpus(TypedDict, total=False):
    documents: list[str]
    counts: Annotated[Counter, operator.add]
    commonest: list[tuple[str, int]]


def split(state: Corpus):
    return [Send("count", document) for document in state["documents"]]


def count(document: str):
    return {"counts": Counter(document.split())}


def rank(state: Corpus):
    return {"commonest": state["counts"].most_common(2)}


builder = StateGraph(Corpus).add_sequence([count, rank])
builder.add_conditional_edges(START, split, ["count"])

if __name__ == "__main__":
    graph = builder.compile(checkpointer=MemorySaver())
    thread = {"configurable": {"thread_id": "word-count"}}
    documents = ["save every step", "replay any step", "fork any step"]
    print("commonest:", graph.invoke({"documents": documents}, thread)["commonest"])

    mapped = next(state for state in graph.get_state_history(thread) if "count" in state.next)
    for task in mapped.tasks:
        print("recorded:", dict(task.result["counts"]))

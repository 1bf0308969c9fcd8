import importlib

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.migrate import import_threads
from forkpoint.types import Command
from langgraph.checkpoint.sqlite import SqliteSaver as LangGraphSaver


def build(library, saver):
    graph = importlib.import_module(f"{library}.graph")
    interrupt = importlib.import_module(f"{library}.types").interrupt

    def approve(state):
        return {"approved": interrupt("Refund 40 EUR?")}

    builder = graph.StateGraph(dict).add_node(approve).add_edge(graph.START, "approve")
    return builder.compile(saver)


config = {"configurable": {"thread_id": "order-17"}}
with LangGraphSaver.from_conn_string("app.db") as saver:
    (question,) = build("langgraph", saver).invoke({}, config)["__interrupt__"]

report = import_threads("app.db", "app.db")
assert (report.imported, report.refused) == (1, {})

with SqliteSaver.from_conn_string("app.db") as saver:
    answer = Command(resume={question.id: True})
    assert build("forkpoint", saver).invoke(answer, config) == {"approved": True}

from datetime import timedelta
from typing import TypedDict

from forkpoint.checkpoint.sqlite import SqliteSaver
from forkpoint.graph import START, StateGraph


class State(TypedDict):
    n: int


saver = SqliteSaver.from_conn_string("threads.db")
builder = StateGraph(State).add_node("count", lambda state: {"n": state["n"] + 1})
graph = builder.add_edge(START, "count").compile(checkpointer=saver)
for n in range(3):
    graph.invoke({"n": n}, {"configurable": {"thread_id": "chat-1"}})


assert [info.thread_id for info in saver.list_threads(status="done", prefix="chat-")] == ["chat-1"]


saver.copy_thread("chat-1", "experiment")
assert graph.get_state({"configurable": {"thread_id": "experiment"}}).values == {"n": 3}


assert saver.prune(["chat-1"], keep=4, dry_run=True).checkpoints == 5
assert saver.prune(keep=4).threads == 2
assert saver.prune(older_than=timedelta(days=30)).checkpoints == 0


for info in saver.list_threads(status="done", older_than=timedelta(days=90)):
    saver.delete_thread(info.thread_id)
saver.delete_thread("experiment")
saver.close()

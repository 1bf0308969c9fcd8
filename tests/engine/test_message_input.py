"""Messages as JSON spells them."""

from forkpoint.graph import START, MessagesState, StateGraph


def test_a_role_and_text_pair_may_be_a_list(saver, config):
    builder = StateGraph(MessagesState).add_node("idle", lambda state: None).add_edge(START, "idle")
    (message,) = builder.compile(saver).invoke({"messages": [["user", "lamp"]]}, config)["messages"]
    assert (message.type, message.content) == ("human", "lamp")

"""An agent whose refund tool waits for approval. The other answer is then tried on a branch."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.prebuilt import ToolNode, tools_condition
from forkpoint.types import Command, interrupt


@tool
def look_up_order(order: int) -> str:
    """Return the state and the price of an order."""
    return f"Order {order} arrived damaged and cost 40 EUR."


@tool
def refund(order: int, euros: int) -> str:
    """Pay money back for an order."""
    # The tool starts again when the answer comes, so the payment belongs after the question.
    if not interrupt(f"Refund {euros} EUR for order {order}?"):
        return "The refund was declined."
    return f"Refunded {euros} EUR."


class ScriptedModel(BaseChatModel):
    """Needs no key: it looks the order up, asks for a refund and reports the result."""

    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        script = [("look_up_order", {"order": 17}), ("refund", {"order": 17, "euros": 40})]
        turn = sum(message.type == "ai" for message in messages)
        if turn < len(script):
            name, args = script[turn]
            reply = AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call-{turn}"}])
        else:
            reply = AIMessage(messages[-1].text)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build(model: BaseChatModel):
    tools = [look_up_order, refund]
    with_tools = model.bind_tools(tools)

    def agent(state: MessagesState):
        return {"messages": [with_tools.invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(agent).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    return builder.add_conditional_edges("agent", tools_condition)


def main(model: BaseChatModel):
    agent = build(model).compile(checkpointer=MemorySaver())
    thread = {"configurable": {"thread_id": "order-17"}}
    agent.invoke({"messages": [("user", "Order 17 is broken. Please refund it.")]}, thread)
    paused = agent.get_state(thread)
    if not paused.interrupts:
        print(f"No approval needed: {paused.values['messages'][-1].text}")
        return
    for approved in False, True:
        answers = {question.id: approved for question in paused.interrupts}
        result = agent.invoke(Command(resume=answers), paused.config)
        print(f"{paused.interrupts[0].value} {approved} -> {result['messages'][-1].text}")


if __name__ == "__main__":
    main(ScriptedModel())

"""A chatbot that remembers its conversation, streams its replies and can take a turn back."""

from langchain_core.language_models import BaseChatModel, SimpleChatModel

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.graph import START, MessagesState, StateGraph


class Parrot(SimpleChatModel):
    """Needs no key, and shows what it was given."""

    _llm_type = "parrot"

    def _call(self, messages, stop=None, run_manager=None, **options):
        return "You said: " + " / ".join(m.text for m in messages if m.type == "human")


def build(model: BaseChatModel):
    def reply(state: MessagesState):
        return {"messages": [model.invoke(state["messages"])]}

    return StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")


def say(chatbot, text, config):
    print(f"you: {text}\nbot: ", end="")
    for token, _ in chatbot.stream({"messages": [("user", text)]}, config, stream_mode="messages"):
        print(token.text, end="", flush=True)
    print()


def main(model: BaseChatModel):
    chatbot = build(model).compile(checkpointer=MemorySaver())
    thread = {"configurable": {"thread_id": "trip"}}
    say(chatbot, "I am planning a trip to Lisbon.", thread)
    after_first_turn = chatbot.get_state(thread).config
    say(chatbot, "What should I eat there?", thread)
    first_ending = chatbot.get_state(thread).config

    print("-- back to the end of the first turn --")
    say(chatbot, "What should I pack?", after_first_turn)

    for name, config in ("old branch", first_ending), ("new branch", thread):
        messages = chatbot.get_state(config).values["messages"]
        print(f"{name}: {len(messages)} messages, last question {messages[-2].text!r}")


if __name__ == "__main__":
    main(Parrot())

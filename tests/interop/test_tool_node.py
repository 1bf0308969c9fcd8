import asyncio
import subprocess
import sys
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any

import langgraph.graph
import langgraph.prebuilt
import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, ToolException, tool
from pydantic import BaseModel, TypeAdapter, ValidationError

from forkpoint.errors import GraphBubbleUp
from forkpoint.graph import MessagesState, StateGraph
from forkpoint.graph.message import REMOVE_ALL_MESSAGES
from forkpoint.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime, tools_condition
from forkpoint.prebuilt.tool_node import AgentToolNode
from forkpoint.types import Command, Send

CallId = Annotated[str, InjectedToolCallId]


@pytest.fixture(params=["sync", "async"])
def run(request):
    if request.param == "sync":
        return lambda node, *args: node.invoke(*args)
    return lambda node, *args: asyncio.run(node.ainvoke(*args))


def call(name, id="1", **args):
    return {"name": name, "args": args, "id": id, "type": "tool_call"}


def asking(*calls, **state):
    return {"messages": [AIMessage("", tool_calls=list(calls))], **state}


def contents(output):
    return [message.content for message in output["messages"]]


def add(a: int, b: int):
    """Add."""
    return a + b


def fail(kind: str):
    """Raise."""
    raise {"value": ValueError, "key": KeyError, "tool": ToolException}[kind]("broken")


@tool(response_format="content_and_artifact")
def fetch():
    """Return an artifact."""
    return {"city": "Malmö"}, [1, 2]


def returning(value):
    def give():
        """Return the value."""
        return value

    return ToolNode([give])


@dataclass
class Chat:
    messages: list
    user: str = "ada"


def on_value_error(error: ValueError):
    return "custom"


def on_either(error: KeyError | ToolException):
    return "custom"


def observed(node_class, input, options):
    """What a node does inside a LangGraph run, without the wording of its error messages."""
    outputs = []
    node = node_class([add, fail, fetch], **options)
    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState)
    builder.add_node("probe", lambda _: outputs.append(node.invoke(input)))
    try:
        builder.set_entry_point("probe").compile().invoke({"messages": []})
    except (ToolException, ValueError, KeyError) as error:
        return next(k for k in (ToolException, ValueError, KeyError) if isinstance(error, k))
    (output,) = outputs
    [(key, messages)] = output.items() if isinstance(output, dict) else [(None, output)]
    return key, [
        (
            m.name,
            m.tool_call_id,
            m.artifact,
            m.content if m.status == "success" else None,
            m.content == "custom",
        )
        for m in messages
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "default",
        True,
        False,
        "custom",
        KeyError,
        (ValueError, ToolException),
        on_value_error,
        on_either,
        lambda error: "custom",
    ],
)
def test_error_handling_matches_langgraph(setting):
    options = {} if setting == "default" else {"handle_tool_errors": setting}
    failing = [call("fail", kind=kind) for kind in ("value", "key", "tool")]
    for bad in [call("nope"), call("add", a="x"), *failing]:
        state = asking(call("fetch", "0"), bad)
        expected = observed(langgraph.prebuilt.ToolNode, state, options)
        assert observed(ToolNode, state, options) == expected, bad


@pytest.mark.parametrize("options", [{}, {"messages_key": "chat"}])
def test_input_forms_match_langgraph(options):
    calls = [call("add", a=1, b=2), call("fetch", "2")]
    asked, human = AIMessage("", tool_calls=calls), HumanMessage("hi")
    states = [{"messages": [asked, human]}, {"chat": [asked]}, Chat([asked]), asking(), {}]
    for input in [*states, [asked], [human], calls, calls[0]]:
        expected = observed(langgraph.prebuilt.ToolNode, input, options)
        assert observed(ToolNode, input, options) == expected, input


def test_error_messages_tell_the_model_what_to_change(run):
    unknown, bad = contents(run(ToolNode([add]), asking(call("sum"), call("add", "2", a="x"))))
    assert "'sum'" in unknown
    assert "add" in unknown
    assert "\na: " in bad
    assert "\nb: " in bad


def test_a_validation_error_inside_a_tool_is_answered_only_in_an_agent(run):
    def parse():
        """Fail."""
        TypeAdapter(int).validate_python("x")

    def explain(error: ValidationError):
        return "mine"

    given = asking(call("parse"))
    assert "valid integer" in contents(run(AgentToolNode([parse]), given))[0]
    assert contents(run(ToolNode([parse], handle_tool_errors=explain), given)) == ["mine"]
    [text] = contents(run(ToolNode([parse], handle_tool_errors=True), given))
    assert text.startswith("Error: the tool raised 1 validation error")
    with pytest.raises(ValidationError):
        run(ToolNode([parse]), given)


def test_an_injected_value_of_the_wrong_type_is_not_blamed_on_the_model(run):
    with pytest.raises(ValidationError, match="user"):
        run(ToolNode([who]), asking(call("who"), user=7))


def test_only_an_agent_drops_a_hidden_argument_that_has_a_default(run):
    def pay(user: Annotated[str, InjectedToolArg], limit: Annotated[int, InjectedToolArg] = 5):
        """Pay."""
        return f"{user} {limit}"

    calls = [call("pay", user="ada", limit=900)]
    assert contents(run(AgentToolNode([pay]), calls)) == ["ada 5"]
    assert contents(run(ToolNode([pay]), calls)) == ["ada 900"]


def test_an_untyped_runtime_is_injected_unless_it_has_another_value(run):
    def films(runtime):
        """Find films of this length."""
        return type(runtime).__name__

    def shorts(runtime=10):
        """Find short films."""
        return type(runtime).__name__

    calls = [call("films", runtime=90), call("films", "2"), call("shorts", "3")]
    assert contents(run(ToolNode([films, shorts]), calls)) == ["int", "ToolRuntime", "int"]
    assert contents(run(AgentToolNode([films, shorts]), calls)) == ["ToolRuntime"] * 3


def test_a_typed_parameter_named_runtime_is_the_models(run):
    def films(runtime: int):
        """Find films of this length."""
        return runtime

    assert contents(run(ToolNode([films]), asking(call("films", runtime=90)))) == ["90"]


@pytest.mark.filterwarnings("error")
def test_a_runtimes_type_parameters_are_not_validated(run):
    class Client:
        pass

    def look(runtime: ToolRuntime[Client]):
        """Name the user."""
        return runtime.state.user

    assert contents(run(ToolNode([look]), Chat(asking(call("look"))["messages"]))) == ["ada"]


def test_a_tools_stop_iteration_reaches_its_handler():
    def first():
        """Find nothing."""
        return next(iter(()))

    node = ToolNode([first], handle_tool_errors=StopIteration)
    assert "StopIteration()" in contents(node.invoke(asking(call("first"))))[0]


def test_a_wrapper_that_returns_no_answer_is_refused(run):
    async def unawaited(request, execute):
        return None

    for wrapper in lambda request, execute: None, unawaited:
        with pytest.raises(TypeError, match="wrap_tool_call"):
            run(ToolNode([add], wrap_tool_call=wrapper), asking(call("add", a=1, b=2)))


def test_a_bad_error_setting_is_refused_at_once():
    def on_int(error: int):
        return "never"

    for setting in [[ValueError], (int,), on_int]:
        with pytest.raises(ValueError, match="handle_tool_errors"):
            ToolNode([add], handle_tool_errors=setting)


@pytest.mark.parametrize("setting", [True, "custom", Exception, lambda error: "custom"])
def test_interrupts_pass_through_every_handler(run, setting):
    def pause():
        """Pause."""
        raise GraphBubbleUp

    node = ToolNode([add, pause], handle_tool_errors=setting)
    with pytest.raises(GraphBubbleUp):
        run(node, asking(call("add", a=1, b=1), call("pause", "2")))


def test_calls_overlap_see_the_context_and_answer_in_call_order(run):
    user, second_done = ContextVar("user"), threading.Event()

    def first():
        """Wait."""
        return f"{user.get()} {second_done.wait(30)}"

    def second():
        """Release."""
        second_done.set()
        return user.get()

    user.set("ada")
    output = run(ToolNode([first, second]), asking(call("first"), call("second", "2")))
    assert contents(output) == ["ada True", "ada"]


def test_name_tags_and_config(run):
    def look(config: RunnableConfig):
        """Read the config."""
        return f"{config['configurable']['user']} {config['tags']}"

    node = ToolNode([look, fetch], name="act", tags=["slow"])
    assert (node.name, ToolNode([]).name) == ("act", "tools")
    assert node.tools_by_name["fetch"] is fetch
    output = run(node, asking(call("look")), {"configurable": {"user": "ada"}})
    assert contents(output) == ["ada ['slow']"]


def who(
    state: Annotated[Any, InjectedState],
    user: Annotated[str, InjectedState("user")],
    id: CallId,
    plan: Annotated[str, InjectedState("plan")] = "free",
):
    """Describe the caller."""
    return f"{type(state).__name__} {user} {id} {plan}"


def test_injected_values_override_the_models_and_stay_out_of_the_conversation(run):
    node, state = ToolNode([who]), asking(call("who", user="eve", plan="gold"), user="bob")
    assert contents(run(node, state)) == ["dict bob 1 free"]
    assert contents(run(node, Chat(state["messages"]))) == ["Chat ada 1 free"]
    assert state["messages"][0].tool_calls[0]["args"] == {"user": "eve", "plan": "gold"}
    assert node.tools_by_name["who"].tool_call_schema.model_fields == {}


def test_injection_works_beside_an_explicit_schema(run):
    class Query(BaseModel):
        text: str

    @tool(args_schema=Query)
    def search(text: str, user: Annotated[str, InjectedState("user")]):
        """Search."""
        return f"{user} {text}"

    assert contents(run(ToolNode([search]), asking(call("search", text="x"), user="a"))) == ["a x"]


def test_the_runs_store_is_injected_even_when_empty(run):
    def remember(fact: str, store: Annotated[Any, InjectedStore()]):
        """Write to the store."""
        store.append(fact)

    store = []
    builder = StateGraph(MessagesState).add_node(ToolNode([remember])).set_entry_point("tools")
    run(builder.compile(store=store), asking(call("remember", fact="tea")))
    assert store == ["tea"]


def test_what_cannot_be_injected_is_raised_and_not_blamed_on_the_model(run):
    def recall(store: Annotated[Any, InjectedStore()]):
        """Read the store."""

    node = ToolNode([who, recall], handle_tool_errors=True)
    with pytest.raises(KeyError, match="'user'"):
        run(node, asking(call("who")))
    with pytest.raises(KeyError, match="'user'"):
        run(node, [call("who")])
    with pytest.raises(ValueError, match=r"compile\(store="):
        run(node, asking(call("recall")))


def test_a_command_comes_back_beside_the_other_answers(run):
    class Counter(BaseTool):
        name: str = "count"
        description: str = "Count."
        calls: int = 0

        def _run(self, id: CallId):
            self.calls += 1
            return Command(update={"messages": [ToolMessage("ok", tool_call_id=id)]}, goto="next")

    counter = Counter()
    command, update = run(ToolNode([counter, add]), asking(call("count"), call("add", a=1, b=2)))
    assert (type(command), command.goto, counter.calls) == (Command, "next", 1)
    assert command.update["messages"][0].name == "count"
    assert contents(update) == ["3"]


def test_a_coroutine_tool_may_return_a_command():
    async def leave():
        """Leave."""
        return Command(goto="exit")

    assert asyncio.run(ToolNode([leave]).ainvoke(asking(call("leave")))) == [Command(goto="exit")]


def test_a_command_that_updates_must_answer_its_call_once(run):
    state, answer = asking(call("give")), ToolMessage("ok", tool_call_id="1")
    silent = Command(update={"user": "bob"})
    for wrong in silent, [answer, answer], Command(update=[answer]):
        with pytest.raises(ValueError, match="'give'"):
            run(returning(wrong), state)
    assert run(returning([silent, answer]), state) == [silent, {"messages": [answer]}]
    for fine in (
        Command(update={"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES)]}),
        Command(update={"user": "bob"}, graph=Command.PARENT, goto="other"),
    ):
        assert run(returning(fine), state) == [fine]


def test_sends_to_the_parent_are_combined(run):
    send, state = Send("worker", 1), asking(call("give"), call("give", "2"))
    combined = [Command(graph=Command.PARENT, goto=[send, send])]
    assert run(returning(Command(graph=Command.PARENT, goto=[send])), state) == combined
    handoff = Command(graph=Command.PARENT, goto=[send], update={"user": "b"})
    assert run(returning(handoff), asking(call("give"))) == [handoff]


def test_tools_condition():
    messages = asking(call("add"))["messages"]
    assert tools_condition(messages) == tools_condition(Chat(messages)) == "tools"
    assert tools_condition({"chat": messages}, messages_key="chat") == "tools"
    assert tools_condition({"messages": [*messages, HumanMessage("hi")]}) == "__end__"
    assert tools_condition(asking()) == "__end__"
    with pytest.raises(ValueError, match="messages_key"):
        tools_condition({"chat": messages})


def test_a_missing_langchain_names_the_extra():
    code = "import sys; sys.modules['langchain_core'] = None; import forkpoint.prebuilt"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "MissingExtraError" in done.stderr
    assert "forkpoint[langchain]" in done.stderr

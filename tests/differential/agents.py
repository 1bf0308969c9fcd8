"""Seeded agents for `create_react_agent`: their settings, their model's script and their tools.

To print one case and its differences: python -m differential.agents SEED
"""

import asyncio
import operator
import random
import sys
import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel

from differential.engines import OURS, REFERENCE
from differential.labels import differences, type_name

CALLS = [
    ("add", {"a": 1, "b": 2}),
    ("add", {"a": "x"}),
    ("unknown", {}),
    ("words", {}),
    ("look", {"runtime": "forged"}),
    ("count", {"messages": []}),
    ("remember", {"fact": "tea"}),
    ("note", {}),
    ("approve", {}),
    ("finish", {}),
    ("fail", {}),
]
CHOICES = {
    "style": ["sync", "async"],
    "version": ["v1", "v2"],
    "schema": ["default", "dict", "dict", "pydantic"],
    "prompt": [None, "text", "message", "function", "runnable"],
    "model": ["plain", "bound", "chosen"],
    "format": [None, None, "schema", "instructed"],
    "before": [None, "input", "input", "trail"],
    "after": [None, None, "trail", "refuse"],
    "errors": ["default", True, True, "Try later.", KeyError],
    "wrapper": [None, None, "edit", "retry", "skip"],
    "stop": [None, None, "interrupt_before", "interrupt_after"],
    "limit": [50, 50, 50, 3, 4, 5, 6],
    "name": [None, "desk"],
    "has_tools": [True] * 9 + [False],
}


class Verdict(BaseModel):
    text: str


@dataclass
class Context:
    user: str


class Scripted(BaseChatModel):
    """Its nth reply in a conversation makes the calls `script[n]`. It logs what it is asked."""

    script: list
    asked: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(each) for each in tools], **options)

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **options):
        self.asked.append((plain(messages), tools))
        turn = sum(isinstance(message, AIMessage) for message in messages)
        if [each["function"]["name"] for each in tools] == ["Verdict"]:
            wanted = [("Verdict", {"text": f"after {turn}"})]
        else:
            wanted = self.script[turn] if turn < len(self.script) else []
        calls = [{"name": n, "args": a, "id": f"c{turn}.{i}"} for i, (n, a) in enumerate(wanted)]
        reply = AIMessage(f"reply {turn}", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def plain(value):
    """Without ids, and without the wording of errors, which is each engine's own."""
    if isinstance(value, BaseMessage):
        is_worded = getattr(value, "status", "") == "error" and value.content.startswith("Error")
        rest = [getattr(value, key, None) for key in ("tool_calls", "tool_call_id", "status")]
        return value.type, value.name, "Error" if is_worded else value.content, *rest
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__name__ == "Command":
        return "Command", plain(value.update), plain(value.goto)
    return value.value if type(value).__name__ == "Interrupt" else value


def prebuilt(api, module=""):
    return import_module(f"{api.name}.prebuilt{module}")


def create(api, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return prebuilt(api).create_react_agent(*arguments, **options)


def generate(seed):
    draw = random.Random(seed)
    case = {key: draw.choice(choices) for key, choices in CHOICES.items()}
    case["script"] = [draw.sample(CALLS, draw.randint(1, 3)) for _ in range(draw.randint(0, 3))]
    if case["after"]:
        case["version"] = "v2"  # LangGraph's v1 fails with this hook.
    if case["schema"] == "pydantic" and case["before"]:
        case["before"] = "input"  # There, LangGraph requires the hook to write the model's input.
    if case["version"] == "v1":
        # When one call of a task pauses or fails, LangGraph drops the others wherever they are.
        stops = [("approve", {}), ("fail", {})]
        case["script"] = [[c for c in calls if c in stops][:1] or calls for calls in case["script"]]
    return case


def field(state, key):
    return state.get(key) if isinstance(state, dict) else getattr(state, key)


def trail(case, entry):
    return {} if case["schema"] == "default" else {"trail": [entry]}


def make_tools(api, case):
    names = prebuilt(api)

    def add(a: int, b: int):
        return a + b

    def words():
        return ["a", "b"]

    def look(runtime: names.ToolRuntime[Context, Any]):
        runtime.stream_writer(f"looking {runtime.tool_call_id}")
        runtime.emit_output_delta("half")
        seen = len(field(runtime.state, "messages"))
        return f"{runtime.context.user} {seen} {len(runtime.tools)} {runtime.store is not None}"

    def count(messages: Annotated[list, names.InjectedState("messages")]):
        return len(messages)

    def remember(fact: str, store: Annotated[Any, names.InjectedStore()], config: RunnableConfig):
        store.put(("facts",), config["metadata"]["lc_tool_call_id"], {"fact": fact})

    def note(id: Annotated[str, InjectedToolCallId]):
        answer = {"messages": [ToolMessage("noted", tool_call_id=id)]}
        return api.Command(update=answer | trail(case, id))

    def approve():
        return api.interrupt("May I?")

    def finish():
        return "finished"

    def fail():
        raise ValueError("broken")

    functions = add, words, look, count, remember, note, approve, finish, fail
    return [
        tool(f.__name__, description="A tool.", return_direct=f is finish)(f) for f in functions
    ]


def make_wrappers(case):
    def edited(request):
        call = request.tool_call
        if case["wrapper"] == "edit" and call["name"] == "add":
            return request.override(tool_call={**call, "args": {"a": 20, "b": 22}})
        return request

    def skipped(request):
        if case["wrapper"] == "skip" and request.tool is None:
            return ToolMessage("skipped", tool_call_id=request.runtime.tool_call_id)
        return None

    def is_final(answer):
        return case["wrapper"] != "retry" or getattr(answer, "status", "") != "error"

    def wrap(request, execute):
        answer = skipped(request) or execute(edited(request))
        return answer if is_final(answer) else execute(request)

    async def awrap(request, execute):
        answer = skipped(request) or await execute(edited(request))
        return answer if is_final(answer) else await execute(request)

    if case["wrapper"] is None:
        return {}
    return {"wrap_tool_call": wrap, "awrap_tool_call": awrap if case["name"] else None}


def make_schema(api, case):
    class Dict(api.MessagesState):
        remaining_steps: api.RemainingSteps
        structured_response: Any
        trail: Annotated[list, operator.add]

    class Model(BaseModel):
        messages: Annotated[list, api.add_messages]
        remaining_steps: api.RemainingSteps = 25
        structured_response: Any = None
        trail: Annotated[list, operator.add] = []

    return {"default": None, "dict": Dict, "pydantic": Model}[case["schema"]]


def make_options(api, case):
    def prompt(state, config, *, store):
        facts = len(store.search(("facts",)))
        return [("system", f"{config['metadata']['langgraph_node']} {facts}"), *messages(state)]

    def messages(state):
        return field(state, "messages")

    def before(state):
        if case["before"] == "input":
            return {"llm_input_messages": [SystemMessage("Trimmed."), *messages(state)[1:]]}
        return trail(case, "before")

    def after(state):
        calls = messages(state)[-1].tool_calls[:1] if case["after"] == "refuse" else []
        refusals = [ToolMessage("refused", tool_call_id=call["id"]) for call in calls]
        return {"messages": refusals, **trail(case, "after")}

    prompts = {"text": "Be kind.", "message": SystemMessage("Be brief."), "function": prompt}
    prompts["runnable"] = RunnableLambda(lambda state: ["Hello.", *messages(state)])
    return {
        "prompt": prompts.get(case["prompt"]),
        "response_format": {"schema": Verdict, "instructed": ("Judge.", Verdict)}.get(
            case["format"]
        ),
        "pre_model_hook": before if case["before"] else None,
        "post_model_hook": after if case["after"] else None,
        "state_schema": make_schema(api, case),
        "context_schema": Context,
        "version": case["version"],
        "name": case["name"],
        **({case["stop"]: ["tools"]} if case["stop"] and case["has_tools"] else {}),
    }


def build(api, case, asked):
    tools = make_tools(api, case) if case["has_tools"] else []
    errors = {} if case["errors"] == "default" else {"handle_tool_errors": case["errors"]}
    settings = errors | make_wrappers(case)
    model = Scripted(script=case["script"], asked=asked)
    bound = model.bind_tools(tools)
    models = {"plain": model, "bound": bound}
    models["chosen"] = lambda state, runtime: bound if runtime.context.user else None
    return create(
        api,
        models[case["model"]],
        prebuilt(api).ToolNode(tools, **settings) if settings else tools,
        checkpointer=api.MemorySaver(),
        store=InMemoryStore(),
        **make_options(api, case),
    )


def stream(graph, given, config, style):
    """The chunks in no order, since parallel calls have none, and the error if there was one."""
    chunks, options = [], {"stream_mode": ["updates", "custom", "tools"], "context": Context("ada")}

    async def consume():
        async for chunk in graph.astream(given, config, **options):
            chunks.append(chunk)

    try:
        if style == "async":
            asyncio.run(consume())
        else:
            chunks.extend(graph.stream(given, config, **options))
    except (ToolException, ValueError):  # Of two calls that fail, either may be the first.
        return "a call failed"
    except Exception as error:
        return f"raised {type_name(error)}"
    return sorted(map(repr, plain(chunks)))


def observe(api, case):
    asked, runs = [], []
    graph = build(api, case, asked)
    config = {"configurable": {"thread_id": "t"}, "recursion_limit": case["limit"]}
    for text in "first", "second":
        given = {"messages": [("user", text)]}
        for _ in range(12):
            runs.append({"chunks": (chunks := stream(graph, given, config, case["style"]))})
            if isinstance(chunks, str):  # Which siblings had ended by then is a matter of timing.
                return {"runs": runs, "asked": asked}
            state = graph.get_state(config)
            runs[-1] |= {"values": plain(state.values), "next": state.next}
            if not state.next:
                break
            answers = {question.id: "yes" for question in state.interrupts}
            given = api.Command(resume=answers) if answers else None
    drawing = graph.get_graph()
    return {
        "runs": runs,
        "asked": asked,
        "steps": [(s.metadata["step"], s.next) for s in graph.get_state_history(config)],
        "nodes": list(drawing.nodes),
        "edges": sorted((e.source, e.target, e.conditional) for e in drawing.edges),
    }


def compare(seed):
    case = generate(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pydantic serializer warnings")  # LangGraph's runtime.
        reference = observe(REFERENCE, case)
    return [
        f"at {path}:\n  langgraph: {theirs}\n  forkpoint: {ours}"
        for path, theirs, ours in differences(reference, observe(OURS, case))
    ]


if __name__ == "__main__":
    print(generate(int(sys.argv[1])), *compare(int(sys.argv[1])), sep="\n")

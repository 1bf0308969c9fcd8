"""In a browser: messages, changed texts, comparisons and the tasks of a fan-out."""

import re
import threading
from contextlib import suppress
from typing import TypedDict

import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_openai import ChatOpenAI
from playwright.sync_api import expect

from forkpoint.graph import START, MessagesState, StateGraph
from forkpoint.timeline import Timeline
from forkpoint.types import Send
from support.fake_openai import Call, FakeOpenAI, Thought
from support.graphs import in_sequence
from support.web import SERVER_PRICE, State, chain, invoices, run, ship

ESSAY = " ".join(f"word{n}" for n in range(600))


def chat(**nodes):
    return in_sequence(MessagesState, nodes)


def says(*messages):
    return lambda state: {"messages": list(messages)}


def turn(page, index):
    return page.locator(".turn", has=page.locator(f'[data-key="messages[{index}]"]'))


def test_the_providers_messages_are_drawn_as_what_they_are(page, serve, db):
    def script(request):
        if request["model"] == "broken":
            return Call("pay", '{"usd": 4')
        return [Thought("Look it up."), ESSAY, Call("find", {"city": "Oslo"})]

    def asks(model):
        return lambda state: {"messages": [model.invoke("hi")]}

    with FakeOpenAI(script) as fake:
        root = fake.url.removesuffix("/v1")
        claude = ChatAnthropic(model="m", api_key="k", base_url=root, max_tokens=9)
        broken = ChatOpenAI(model="broken", api_key="k", base_url=fake.url)
        run(chat(first=asks(claude), second=asks(broken)), db, "t", {"messages": [("user", "hi")]})
    page.goto(serve(db).url("thread", id="t"))
    expect(turn(page, 1).locator(".is-thinking")).to_contain_text("Look it up.")
    expect(turn(page, 1).locator(".call")).to_have_text("find(city='Oslo')")
    expect(turn(page, 2).locator(".call.failed")).to_contain_text('invalid callpay({"usd": 4)')

    page.keyboard.press("ArrowLeft")
    page.get_by_role("tab", name="Changes").click()
    expect(page.locator(".changes .call")).to_have_text("find(city='Oslo')")
    expect(page.locator(".changes .said")).to_contain_text("…")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator(".changes .said pre")).to_have_text(ESSAY)


def test_dict_messages_hide_nothing(page, serve, db):
    arguments = f'{{"note": "{ESSAY}"}}'
    call = {"id": "1", "type": "function", "function": {"name": "save", "arguments": arguments}}
    picture = {"type": "image", "source": {"media_type": "image/png", "data": "A" * 3000}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": "disk full"}
    log = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": [result, picture, {"type": "hologram", "size": 3}]},
        {"type": "function_call", "call_id": "2", "name": "ping", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "2", "output": "pong"},
    ]
    run(chain(talk=lambda _: {"log": log}), db, "t")
    page.goto(serve(db).url("thread", id="t"))
    first, second, _, fourth = (page.locator(".message").nth(at) for at in range(4))
    expect(first).to_contain_text("…)")
    first.get_by_role("button", name="Show all").click()
    expect(first.locator("pre")).to_have_text(arguments)
    expect(page.locator("#blame")).to_have_count(0)
    expect(second.locator(".is-result")).to_have_text("result · save · errordisk full")
    expect(second.locator(".is-attachment")).to_contain_text("image/png, 3,000 characters of data")
    expect(second.locator(".is-other")).to_contain_text("'size': 3")
    expect(fourth).to_have_text("toolpingpong")


def test_a_state_with_a_role_and_a_content_is_not_a_message(page, serve, db):
    class Post(TypedDict):
        role: str
        content: str

    run(in_sequence(Post, {"write": lambda _: {"content": "Hi"}}), db, "t", {"role": "editor"})
    page.goto(serve(db).url("thread", id="t"))
    expect(page.locator("button.pick .key")).to_have_text(["role", "content"])


@pytest.mark.parametrize("view", ["thread", "compare"])
def test_a_long_text_opens_at_its_changed_words(page, serve, db, view):
    old = f"🙂 {ESSAY} " * 6 + "refund 40"
    new = old.removesuffix("40") + "4000"
    run(chain(a=lambda _: {"data": old}, b=lambda _: {"data": new}), db, "t")
    query = {"id": "t", "tab": "changes"} if view == "thread" else {"a": "t@1", "b": "t@2"}
    page.goto(serve(db).url(view, **query))
    expect(page.locator(".words del")).to_have_text("40")
    expect(page.locator(".words ins")).to_have_text("4000")
    expect(page.locator(".words ins")).to_be_in_viewport()
    page.locator(".words button").click()
    page.get_by_role("button", name=re.compile(r"^… \d,\d{3} characters")).click()
    expect(page.locator(".words button")).to_have_count(0)
    assert page.locator(".words").text_content() == f"{old}4000"


def test_many_changed_words_come_a_page_at_a_time(page, serve, db):
    new = ESSAY.replace("0 ", "x ")
    run(chain(a=lambda _: {"data": ESSAY}, b=lambda _: {"data": new}), db, "t")
    site = serve(db)
    page.goto(site.url("thread", id="t", tab="changes"))
    page.get_by_role("button", name="more changes").click()
    expect(page.locator(".words ins")).to_have_count(60)
    asked = {"a": "t", "b": "t", "a_path": "data", "b_path": "data"}
    assert "not a text" in site.get("words", **asked | {"a_path": "log"}).json["message"]
    assert "has only" in site.get("words", **asked, b_offset=10**6).json["message"]


def test_compare_says_where_a_fix_parts_from_the_failure(page, serve, db):
    timeline = Timeline(db, invoices(db))
    timeline.fork("broken", "fix", set={SERVER_PRICE: 1249.0})
    timeline.fork("broken", "held", set={"email": ESSAY}, run=False)
    site = serve(db)
    page.goto(site.url("compare", a="broken@main", b="broken@fix"))
    expect(page.locator(".notice")).to_contain_text(re.compile("differ at step 7: .* is on fix"))
    expect(page.locator(".sides .pill")).to_have_text(["failed", "done"])
    expect(page.locator(".changes").first.locator("ins")).to_have_text("1249.0")
    page.goto(site.url("compare", a="broken@held", b="broken@main"))
    expect(page.locator(".sides .pill")).to_have_text(["paused", "failed"])
    expect(page.locator(".changes").first).to_contain_text("word0 word1")

    page.goto(site.url("thread", id="broken", at="fix", pick=SERVER_PRICE))
    expect(page.locator("#blame .about p").nth(1)).to_have_text("Edited by hand at step 7.")
    expect(page.locator("#blame .about p")).to_have_count(2)


def test_a_side_that_waits_for_an_answer_is_paused(serve, db):
    run(chain(ship), db, "t")
    found = serve(db).get("compare", a="t@-1", b="t").json
    assert (found["a"]["status"], found["b"]["status"]) == (None, "paused")


def test_search_finds_a_providers_error_and_a_pasted_id(page, serve, db):
    def script(request):
        raise ValueError("too long. " * 60 + "context_length_exceeded")

    with FakeOpenAI(script) as fake:
        model = ChatOpenAI(model="m", api_key="k", base_url=fake.url)

        def ask(state):
            try:
                model.invoke("hi")
            except openai.BadRequestError as error:
                raise ValueError("The model failed.") from error

        run(chain(ask), db, "chat-1")
    run(chain(ship), db, "other")
    site = serve(db)
    for text, thread in ("context_length_exceeded", "chat-1"), (" other ", "other"):
        page.goto(site.url())
        expect(page.locator("tbody tr")).to_have_count(2)
        page.get_by_role("searchbox").fill(text)
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody tr")).to_contain_text(thread)


@pytest.mark.parametrize("width", [1366, 800])
def test_a_steps_new_message_comes_into_view(page, serve, db, width):
    def step(name):
        return says(SystemMessage(f"Now {name}", id="rules"), AIMessage(f"Reply {name}"))

    earlier = [SystemMessage("Start", id="rules"), *(HumanMessage(f"m{n}") for n in range(130))]
    run(chat(a=step("a"), b=step("b"), c=step("c")), db, "t", {"messages": earlier})
    page.set_viewport_size({"width": width, "height": 820})
    page.goto(serve(db).url("thread", id="t", at="1"))
    expect(page.locator(".said", has_text="Reply a")).to_be_in_viewport()
    page.locator(".pages").get_by_role("button", name="First").click()
    turn(page, 3).locator(".said").click()
    expect(page.locator("#blame")).to_contain_text("messages[3]")
    expect(turn(page, 3)).to_be_in_viewport()
    for name in "bc":
        page.keyboard.press("ArrowRight")
        expect(page.locator(".said", has_text=f"Reply {name}")).to_be_in_viewport()


def test_blame_keeps_the_same_value_selected(page, serve, db):
    trim = says(RemoveMessage("0"), RemoveMessage("1"))
    given = {"messages": [HumanMessage(f"m{n}", id=str(n)) for n in range(3)]}
    run(chat(talk=says(AIMessage("Mine"), AIMessage("Last")), trim=trim), db, "t", given)
    inner = chain(dig=lambda _: {"log": ["ore"]}).compile()
    mine = chain(mine=lambda _: {"log": inner.invoke({"log": []})["log"]})
    run(mine, db, "nested", {"log": ["a", "b"]})
    site = serve(db)
    for thread, path, link, found in [
        ("t", "messages[1]", "Go to step 1", "messages[3] = AIMessage: 'Mine'"),
        ("nested", "log[2]", "In the subgraph", "log[0] = 'ore'"),
    ]:
        page.goto(site.url("thread", id=thread, pick=path))
        page.get_by_role("link", name=link, exact=True).click()
        expect(page.locator("#blame .code")).to_have_text(found)
        expect(page.locator("#panel [aria-pressed=true]")).to_have_attribute(
            "data-key", found.split()[0]
        )


@pytest.mark.parametrize("as_json", [False, True])
def test_an_edited_message_stays_a_message(page, serve, db, as_json):
    def echo(state):
        last = state["messages"][-1]
        return {"messages": [AIMessage(f"{type(last).__name__} {last.id} said {last.content}")]}

    graph = run(chat(echo=echo), db, "t", {"messages": [HumanMessage('Refund "40"', id="h")]})
    page.goto(serve(db, graph).url("thread", id="t", at="0"))
    turn(page, 0).click()
    page.get_by_role("button", name="Edit and fork…").click()
    field = page.get_by_label("Text of the message")
    expect(field).to_have_value('Refund "40"')
    if as_json:
        page.get_by_label("Edit as JSON").check()
        expect(field := page.get_by_label("New value, as JSON")).to_have_value(re.compile("Human"))
    field.fill(field.input_value().replace("40", "50"))
    page.get_by_role("button", name="Fork and run").click()
    expect(page.locator(".said").last).to_have_text('HumanMessage h said Refund "50"')


def test_each_send_has_its_number_its_argument_and_its_error(page, serve, db):
    def work(state):
        barrier.wait(10)  # A failure cancels the tasks that have not started.
        if state["count"] in (3, 12):
            raise ValueError(f"item {state['count']} is bad")

    barrier = threading.Barrier(20)
    builder = StateGraph(State).add_node("work", chain(work).compile())
    builder.add_conditional_edges(START, lambda _: [Send("work", {"count": n}) for n in range(20)])
    with suppress(ValueError):
        builder.compile(db).invoke({}, {"configurable": {"thread_id": "t"}, "max_concurrency": 20})
    page.goto(serve(db).url("thread", id="t", tab="tasks"))
    failures = page.locator("#notices .failure")
    expect(failures).to_contain_text(["item 3 is bad", "item 12 is bad"])
    expect(failures.get_by_role("link")).to_contain_text(["work #4", "work #13"])
    cards = page.locator(".work").first.locator(".task")
    expect(cards).to_have_count(20)
    expect(cards.nth(1).locator("h4, .argument")).to_have_text(["work #13", "{'count': 12}"])
    expect(cards.last.locator("h4, .argument")).to_have_text(["work #20", "{'count': 19}"])

"""Agents from LangGraph's libraries fail, and are found, forked, fixed and replayed offline."""

import asyncio
import json
import shutil
import time

import pytest
from langgraph.types import Command

from forkpoint.engine.output.streams import Sink
from forkpoint.langgraph import attach
from forkpoint.timeline import Timeline
from support import real_agents
from support.fake_openai import FakeOpenAI
from support.real_agents import APPROVE, says
from support.shell import Shell

pytestmark = pytest.mark.slow

THREAD = {"configurable": {"thread_id": "t"}}


CHECKS = """
def has_separator(state):
    return any("1,200" in message.content for message in state["messages"])
"""


def call(agent, given):
    return "__interrupt__" in agent.invoke(given, THREAD)


async def acall(agent, given):
    """As a server does it, so the model streams."""
    events = [event async for event in agent.astream_events(given, THREAD, version="v2")]
    assert "on_chat_model_stream" in {event["event"] for event in events}
    return bool((await agent.aget_state(THREAD)).interrupts)


class Desk:
    """One of the agents as its application runs it, and the command line beside it."""

    def __init__(self, factory, database, style, folder, server):
        self.factory, self.database, self.style, self.server = factory, database, style, server
        self.ledger, self.shell = folder / "ledger", Shell(folder)
        shutil.copy(real_agents.__file__, folder / "desks.py")
        (folder / "checks.py").write_text(CHECKS)
        self.shell.env.update(FORKPOINT_DB=database)
        self.app = "--app", f"desks:{factory}"

    def tell(self, *texts):
        """Send each message and approve what it asks for. Return the messages."""
        agent = attach(getattr(real_agents, self.factory)(), self.database)

        async def talk():
            for text in texts:
                given = says(text)
                while call(agent, given) if self.style == "sync" else await acall(agent, given):
                    given = Command(resume=APPROVE)

        with agent.checkpointer:
            asyncio.run(talk())
            return [message.text for message in agent.get_state(THREAD).values["messages"]]

    def run(self, *arguments, code=0):
        """Run a command, and approve what it asks for."""
        ran = self.shell.json(*arguments, *self.app, code=code)
        if ran["status"] == "paused":
            return self.run("resume", f"t@{ran['branch']}", "--answer", json.dumps(APPROVE))
        return ran

    def replay_offline(self, place):
        """It must end as the branch did, with no request and no payment."""
        before = self.server.count, self.paid()
        ran = self.shell.json("replay", place, "--offline", *self.app)
        assert (ran["status"], ran["calls_made"]) == ("done", 0)
        assert (self.server.count, self.paid()) == before
        assert ran["calls_reused"] >= 3
        assert ran["tokens_saved"] > 0
        return ran

    def paid(self):
        return self.ledger.read_text().splitlines()


@pytest.fixture
def desk(request, factory, database, tmp_path, monkeypatch):
    """Each agent runs sync on one database and async on the other."""
    is_file = database == "sqlite"
    location = str(tmp_path / "desk.db") if is_file else request.getfixturevalue("postgres_url")
    style = "sync" if is_file == (factory in ("approving", "supervised")) else "async"
    with FakeOpenAI(real_agents.script) as server:
        for name, value in real_agents.environment(server, tmp_path / "ledger").items():
            monkeypatch.setenv(name, value)
        yield Desk(factory, location, style, tmp_path, server)


def texts(ran):
    return [message["content"] for message in ran["values"]["messages"]]


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
@pytest.mark.parametrize("factory", real_agents.FACTORIES)
def test_a_failure_is_found_forked_fixed_and_replayed_offline(desk, factory):
    shell, earlier = desk.shell, ["A1 40.00", "A2 5.00"]
    with pytest.raises(ValueError, match="1,200"):
        desk.tell("Refund 40 for order A1", "Refund 5 for order A2", "Refund 1,200 for order B2")
    assert desk.paid() == earlier

    # Found, without the application.
    assert shell.thread_ids("--status", "failed") == ["t"]
    error = shell.json("show", "t")["error"]
    assert error["node"] == ("tools" if factory in ("approving", "deep") else "billing")
    assert "float(amount)" in error["traceback"]
    first_bad = shell.json("bisect", "t", "--bad", "checks:has_separator", *desk.app)["first_bad"]
    request = first_bad["place"]
    assert "(input)" in shell("blame", request, "messages[-1]").stdout

    # Forked with other input.
    edit = 'messages[-1].content="Refund 900 for order B2"'
    forked = desk.run("fork", request, "--name", "less", "--set", edit)
    assert texts(forked)[-1] == "Done. Refunded B2 900.00"
    assert texts(desk.replay_offline(f"t@less:{first_bad['step']}")) == texts(forked)

    # Fixed in the code. Only the call that failed, and what follows it, goes live.
    real_agents.mend(desk.ledger)
    fixed = desk.run("replay", request, "--recorded", "--name", "fixed")
    assert texts(fixed)[-1] == "Done. Refunded B2 1200.00"
    made = [call["name"] for call in fixed["calls"] if not call["reused"]]
    assert (made[0], fixed["calls"][0]["reused"]) == ("refund", True)
    assert desk.paid() == [*earlier, "B2 900.00", "B2 1200.00"]
    assert texts(desk.replay_offline(f"t@fixed:{first_bad['step']}")) == texts(fixed)
    if factory == "approving":
        assert "has been asking for refunds" in texts(fixed)[0]
        assert fixed["answers_reused"] == 1

    # The application sees nothing of all that until a branch is checked out.
    assert shell.thread_ids("--status", "failed") == ["t"]
    shell("checkout", "t@fixed")
    after = desk.tell("Refund 7 for order C3")
    assert "Done. Refunded B2 1200.00" in after
    assert after[-1] == "Done. Refunded C3 7.00"
    assert shell.thread_ids("--status", "done") == ["t"]


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize(
    ("factory", "database"),
    list(zip(real_agents.FACTORIES, ["sqlite", "postgres"] * 2, strict=True)),
)
def test_a_backtest_finds_no_change_and_why_finds_the_amount(desk, factory):
    def refund(order, amount):
        return f"Refunded {order} {float(amount):.2f}"

    with pytest.raises(ValueError, match="1,200"):
        desk.tell("Refund 40 for order A1", "Refund 1,200 for order B2")
    requests = desk.server.count
    with Timeline(desk.database, app=getattr(real_agents, factory)()) as timeline:
        (cause,) = timeline.why("t", stubs={"refund": refund}).causes
        assert (cause.path, cause.good) == ("$input[0].args.amount", "40")
        assert (timeline.backtest().counts, desk.server.count) == ({"same": 1}, requests)
        assert timeline.backtest(models="live").counts == {"same": 1}
    assert desk.paid() == ["A1 40.00"]


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize(("factory", "database"), [("supervised", "sqlite")])
def test_why_stops_at_its_step_though_a_subgraph_runs_ahead_of_the_stream(desk, monkeypatch):
    put = Sink.put

    def lagging(sink, chunk):
        if chunk.data["type"] == "task_result":
            time.sleep(0.1)
        put(sink, chunk)

    with pytest.raises(ValueError, match="1,200"):
        desk.tell("Refund 40 for order A1", "Refund 1,200 for order B2")
    requests, stubs = desk.server.count, {"refund": lambda order, amount: float(amount)}
    monkeypatch.setattr(Sink, "put", lagging)
    with Timeline(desk.database, app=real_agents.supervised()) as timeline:
        for models in ("offline", "live"):
            (cause,) = timeline.why("t", stubs=stubs, models=models).causes
            assert (cause.path, cause.good) == ("$input[0].args.amount", "40")
    assert desk.server.count == requests

"""The options that say what a trial may really do, and the context that it runs with."""

import subprocess
import sys

import pytest

from support.shell import Shell

DESK = ("--set", 'messages[0].content="desk"')
STUB = ("--stub", "stock=fakes:stock")
FAKES = """
def stock(item):
    return f"no {item}"

def context_of(thread_id):
    return {"user": thread_id}

def broken(thread_id):
    raise KeyError(thread_id)

FIXED = {"user": "fixed"}
"""


@pytest.fixture
def shell(tmp_path, engine):
    made = Shell(tmp_path, engine)
    (tmp_path / "fakes.py").write_text(FAKES)
    (tmp_path / "fixed").touch()
    made.env["FORKPOINT_APP"] = "shop:graph"
    made("run", "shop:graph", "--thread", "t", "--input", '{"messages": ["lamp"]}')
    made("resume", "t", "--answer", '"yes"')
    (tmp_path / "live.txt").write_text("")
    return made


@pytest.fixture
def configured(tmp_path, engine):
    made = Shell(tmp_path, engine)
    (tmp_path / "fakes.py").write_text(FAKES)
    made.env["FORKPOINT_APP"] = "shop:configured"
    made("run", "shop:configured", "--thread", "c", "--input", "{}", "--context", '{"user": 7}')
    return made


def live_calls(shell):
    return (shell.folder / "live.txt").read_text().split()


def sources(result):
    return [call["source"] for call in result["calls"]]


def test_models_and_tools_have_a_mode_each(shell):
    done = shell("replay", "t@0", "--models", "live", "--tools", "offline").stdout
    assert "made: Model (model) in plan" in done
    assert "reused: stock (tool) in tools" in done
    assert 'answer reused: "yes" to {"ship": 9.9}' in done
    assert live_calls(shell) == ["model"]
    named = shell.json("replay", "t@0", "--offline", "--live", "stock", "--times", "2")
    assert [sources(run) for run in named["runs"]] == [["recorded", "live"]] * 2


def test_a_stub_stands_in_and_a_changed_state_withholds_the_answer(shell):
    done = shell("fork", "t@0", *DESK, "--tools", "offline", *STUB).stdout
    assert "stubbed: stock (tool) in tools" in done
    assert 'answer withheld: "yes" to {"ship": 9.9}, since messages[0].content has' in done
    assert shell.json("show", "t@fork-1", "messages[-1].content") == "no desk"
    assert live_calls(shell) == ["model"]
    always = shell.json("fork", "t@0", *DESK, *STUB, "--answers", "always")
    assert always["values"]["approved"] == "yes"


def test_an_offered_resume_keeps_the_policy(shell):
    policy = ("--offline", "--ignore", r"\d+ o'clock", *STUB)
    (resume,) = shell.offered(shell("replay", "t@0", "--until", "tools", *policy))
    assert sources(shell.json(*resume)) == ["stub"]
    assert live_calls(shell) == []


def test_a_mismatch_shows_the_difference_and_the_ways_past_it(shell):
    *above, cause = shell("fork", "t@0", *DESK, "--offline", code=1).stderr.splitlines()
    assert "Against the nearest recording:" in above
    assert "lamp" in "".join(above[above.index("Against the nearest recording:") :])
    assert "--models recorded" in cause
    assert "give --ignore or --match position" in cause
    for way in (["--ignore", "lamp|desk"], ["--match", "position"]):
        assert sources(shell.json("fork", "t@0", *DESK, "--offline", *way)) == ["recorded"] * 2
    assert live_calls(shell) == []


def test_later_turns_are_counted_or_run(shell):
    shell("run", "shop:graph", "--thread", "t", "--input", '{"messages": ["desk"]}')
    assert "1 later turn left out." in shell("replay", "t@0", "--offline").stdout
    whole = shell.json("replay", "t@0", "--offline", "--turns", "all")
    assert (whole["turns_left"], whole["calls_reused"]) == (0, 4)


@pytest.mark.slow
def test_a_made_test_names_what_it_really_runs(shell):
    said = shell("make-test", "t@0", "-o", "test_live.py", "--live", "stock").stdout
    assert "Each run of the test really calls: stock." in said
    options = (*STUB, "--match", "position", "--context", "fakes:context_of")
    assert "No model, tool or task" in shell("make-test", "t@0", "-o", "test_s.py", *options).stdout
    command = [sys.executable, "-B", "-c", "import test_s; test_s.test_s()"]
    subprocess.run(command, cwd=shell.folder, check=True)
    assert live_calls(shell) == []


def test_a_context_may_be_named(configured):
    for name, user in [("fakes:context_of", "c"), ("fakes.py:FIXED", "fixed")]:
        result = configured.json("replay", "c@0", "--context", name)
        assert result["values"]["notes"][1] == {"user": user}
    assert "raised KeyError" in configured.error("replay", "c@0", "--context", "fakes:broken")


def test_a_missing_context_is_a_question_on_a_terminal_and_else_a_warning(configured):
    refused = configured("replay", "c@0", is_terminal=True, stdin="n\n", code=1).stderr
    assert "Give --context." in refused
    assert "Nothing was run" in refused
    assert "'replay-1'" in configured.error("show", "c@replay-1")
    agreed = configured("fork", "c@0", is_terminal=True, stdin="y\n").stderr
    assert agreed.count("had a context") == 1
    for done in (configured("replay", "c@0"), configured("replay", "c@0", "-y", is_terminal=True)):
        assert done.stderr.startswith("Warning: The original run of thread 'c' had a context")
    assert "had a context" in configured("make-test", "c@0", "-o", "test_c.py").stderr


@pytest.mark.own_engine("options are read before an engine runs")
def test_a_mistaken_option_is_one_line_and_runs_nothing(shell):
    for arguments, cause in [
        (["replay", "t@0", "--tools", "ofline"], "--tools is one of live, recorded, offline"),
        (["replay", "t@0", "--stub", "stock"], "NAME=module:function"),
        (["replay", "t@0", "--stub", "stock=fakes:stok"], "Did you mean 'stock'"),
        (["replay", "t@0", "--stub", "stock=fakes:FIXED"], "Name a function"),
        (["replay", "t@0", *STUB, "--stub", "stock=fakes:broken"], "twice"),
        (["replay", "t@0", *STUB, "--live", "stock"], "Choose one"),
        (["replay", "t@0", "--ignore", "x"], "Add --models or --tools"),
        (["replay", "t@0", "--offline", "--ignore", "("], "--ignore '(' is no regular"),
        (["fork", "t@0", "--no-run", *STUB], "--stub is about running"),
        (["resume", "t", "--tools", "offline"], "--tools is for a trial"),
        (["make-test", "t@0", "-o", "test_x.py", "--context", '"a"'], "JSON object"),
    ]:
        assert cause in shell.error(*arguments)
    assert live_calls(shell) == []


def test_a_branch_says_afterwards_what_it_really_ran(shell):
    shell("replay", "t@0", "--name", "try", "--models", "offline", *STUB, "--answers", "always")
    shell("replay", "t@try:tools", "--name", "next")
    _, *said = shell("log", "t").stdout.split("\n\nOn ")
    assert [part.splitlines() for part in said] == [
        [
            "try:",
            "  stubbed: stock (tool) in tools",
            "  reused: Model (model) in plan",
            '  answer reused: "yes" to {"ship": 9.9}',
        ],
        ["next:", "  made: stock (tool) in tools"],
    ]
    tried, _ = shell.json("log", "t")["branches"]
    assert sources(tried) == ["recorded", "stub"]
    assert shell.json("show", "t@try:tools")["calls"][0]["stubbed"]


PROMPTED = """
from shop import Model, chain
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "What is left."}}]

def plan(state):
    prompt = [("system", "Be kind. " * 100 + "THE END"), *state["messages"]]
    return {"messages": [Model().invoke(prompt, tools=TOOLS, temperature=0.25)]}

graph = chain(plan=plan)
"""


def test_show_prints_a_request_and_the_way_to_unfold_it(tmp_path, engine):
    shell = Shell(tmp_path, engine)
    (tmp_path / "prompted.py").write_text(PROMPTED)
    shell("run", "prompted:graph", "--thread", "t", "--input", '{"messages": ["lamp"]}')
    shown = shell("show", "t@0")
    request = shown.stdout.partition("Recorded calls")[2]
    for expected in ("Be kind.", "lamp", "tools     stock", "'temperature': 0.25"):
        assert expected in request
    assert "END" not in request
    (unfold,) = shell.offered(shown)
    whole = shell(*unfold).stdout
    assert "END" in whole
    assert "What is left." in whole
    (call,) = shell.json("show", "t@0")["calls"]
    assert call["request"]["system"][0]["content"].endswith("THE END")
    assert (call["stubbed"], type(call["seconds"])) == (False, float)
    assert "no section 'cals'" in shell.error("show", "t", "--section", "cals")

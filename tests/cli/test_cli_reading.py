"""log, show, diff, blame, bisect and export."""

import json
import re

import pytest

from support.shell import Shell

APP = ("--app", "shop:graph")


@pytest.fixture
def shell(tmp_path, engine):
    made = Shell(tmp_path, engine)
    given = '{"messages": ["lamp"], "token": "s3cret-value"}'
    made("run", "shop:graph", "--thread", "t", "--input", given, code=1)
    return made


def rows(done):
    return [row.split() for row in done.stdout.splitlines()]


def test_reading_needs_no_app_and_changes_nothing(shell):
    (shell.folder / "shop.py").unlink()
    (shell.folder / "checks.py").write_text("def bad(state): return state['total'] < 0")
    before = (shell.folder / "forkpoint.db").read_bytes()
    for command in (
        ["log", "t"],
        ["show", "t"],
        ["diff", "t@0", "t"],
        ["blame", "t"],
        ["bisect", "t", "--bad", "checks:bad"],
        ["export", "t", "-o", "t.forkpoint"],
    ):
        assert shell(*command).stdout
        assert shell.json(*command)
        assert "no database at none.db" in shell.error(*command, "--db", "none.db")
    assert (shell.folder / "forkpoint.db").read_bytes() == before
    assert not (shell.folder / "none.db").exists()


def test_log_draws_branches(shell):
    shell("fork", "t@1", "--name", "a", "--no-run")
    shell("fork", "t@1", "--name", "b", "--no-run", "--set", "total=1")
    shell("fork", "t@2", "--name", "c", "--no-run")
    lines = shell("log", "t").stdout.splitlines()
    assert [line[:8].rstrip() for line in lines[1:]] == [
        *("  ●", "  │"),
        *("  │ ●", "  │ │"),
        *("  │ │ ●", "  │ │ │"),
        *("● │ │ │", "│ │ │ │", "│ │ │ │"),
        *("├─╯ │ │", "●   │ │", "├───┴─╯", "●", "●", "●"),
    ]
    assert lines[3].split()[-4:] == ["(edit)", "total", "←", "b"]
    assert re.search(r"ms  items, (notes, )?total  ← main, head$", lines[7])
    assert "then charge failed: ValueError: a negative total" in lines[9]
    assert max(map(len, lines)) <= 80


def test_log_leads_into_a_subgraph(shell):
    (inside,) = [row[-4].rstrip(",") for row in rows(shell("log", "t")) if "subgraph" in row]
    assert [row[3] for row in rows(shell("log", f"t{inside}"))[1:3]] == ["add_up", "pick"]


def test_the_pages_of_a_log_add_up_to_all_of_it(shell):
    commands, steps = [["log", "t", "--limit", "2"]], []
    while commands:
        page = shell(*commands[0])
        steps += [row[1] for row in rows(page) if row[0] == "●"]
        commands = shell.offered(page)
    assert steps == ["3", "2", "1", "0", "-1"]


def test_show_gives_exact_values_and_the_users_frames(shell, engine):
    shown = shell("show", "t").stdout
    for expected in (
        "[Item(name='lamp', price=Decimal('9.90'))]",
        "{'a', 'b'}",
        "(1,)",
        "calls stock {'item': 'lamp'}",
        "✗ charge  failed",
        'raise ValueError("a negative total")',
    ):
        assert expected in shown
    library = "engine" if engine == "forkpoint" else "pregel"
    assert library not in shown
    assert library in shell("show", "t", "--full").stdout
    assert "Model  model in plan, 42 tokens" in shell("show", "t@plan").stdout
    assert "In the subgraph pricing" in shell("show", "t@add_up").stdout


def test_show_takes_a_path(shell):
    assert shell("show", "t", "items[0].price").stdout == "Decimal('9.90')\n"
    assert "tool_call_id='call-1'" in shell("show", "t", "messages[-1]").stdout
    assert shell.json("show", "t", "size") == [1]


def test_long_values_are_folded_unless_asked(shell):
    notes = json.dumps([f"note-{n}" for n in range(100)])
    shell("fork", "t", "--name", "long", "--no-run", "--set", f"notes={notes}")
    for command in (["show", "t@long"], ["show", "t@long", "notes"], ["diff", "t", "t@long"]):
        folded = shell(*command)
        assert "note-50" not in folded.stdout
        assert "--full" in folded.stderr
        assert "note-50" in shell(*command, "--full").stdout
        assert "note-50" in shell(*command, "--json").stdout
    last = shell("blame", "t@long", "notes", "--offset", "-2")
    assert [row[0] for row in rows(last)[1:]] == ["notes", "notes[98]", "notes[99]"]
    assert "2 of 100" in last.stderr


def test_diff_finds_a_change_late_in_a_long_text(shell):
    for name in ("a", "b"):
        shell("fork", "t", "--name", name, "--no-run", "--set", f'token="{"x " * 900}end-{name}"')
    shown = shell("diff", "t@a", "t@b").stdout
    assert "end-a" in shown
    assert "end-b" in shown


def test_diff_says_where_branches_diverge(shell):
    shell("fork", "t@0", "--name", "desk", "--set", 'messages[0].content="desk"', *APP, code=1)
    changes, _, divergence = shell("diff", "t", "t@desk").stdout.partition("Where they diverge")
    assert "messages[2].content '3 of lamp' → '3 of desk'" in " ".join(changes.split())
    assert "~ messages[1].tool_calls[0].args.item\n" in changes
    assert "The state was edited" in divergence
    assert ["1", "plan", "1", "plan"] in [row.split() for row in divergence.splitlines()]
    assert "The states are the same" in shell("diff", "t", "t").stdout


def test_blame_sees_through_subgraphs_and_marks_edits(shell):
    assert ["total", "3", "pricing/add_up", "-1"] in rows(shell("blame", "t"))
    shell("fork", "t", "--name", "fix", "--no-run", "--set", "total=5")
    assert ["total", "3", "(manual", "edit)", "5"] in rows(shell("blame", "t@fix"))
    (command,) = shell.offered(shell("blame", "t", "total"))
    assert shell.json(*command)["state"]["total"] == -1


def test_bisect(shell):
    found = shell("bisect", "t", "--bad", "shop:negative")
    assert "first bad state is at step 3, after pricing" in found.stdout
    assert shell.json(*shell.offered(found)[0])["next"] == ["pricing"]
    assert "No state is bad" in shell("bisect", "t", "--bad", "shop.py:never", *APP).stdout


def test_export_redacts(shell):
    assert "Redacted: token" in shell("export", "t", "-o", "t.fp", "--redact", "token").stdout
    shell("import", "t.fp", "--db", "other.db")
    shown = shell("show", "t", "--db", "other.db").stdout
    assert "a negative total" in shown
    assert "s3cret" not in shown


def test_a_mistake_is_one_line(shell):
    for arguments, cause in [
        (["show", "tt"], "Did you mean 't'"),
        (["show", "t@chrage"], "Did you mean 'charge'"),
        (["show", "t", "totl"], "Did you mean 'total'"),
        (["show", "t", "items["], "column 7"),
        (["log", "t", "--before", "99"], "'99'"),
        (["diff", "t", "t@99"], "from -1 to 3"),
        (["blame", "t", "items[5]"], "[5]"),
        (["bisect", "t", "--bad", "shop:negativ"], "Did you mean 'negative'"),
        (["bisect", "t", "--bad", "shop:START"], "Name a function"),
        (
            ["bisect", "t", "--bad", "shop:broken"],
            "ZeroDivisionError: division by zero (at shop.py",
        ),
        (["export", "t", "-o", "forkpoint.db"], "not an exported thread"),
        (["export", "t", "-o", "gone/t.fp"], "Cannot write"),
        (["export", "t", "-o", "t.fp", "--redact", "tokn"], "Did you mean 'token'"),
    ]:
        assert cause in shell.error(*arguments)


def test_diff_names_the_edit_and_the_changed_words(shell):
    words = [f"w{n}" for n in range(400)]
    shell("fork", "t", "--name", "a", "--no-run", "--set", f"token={json.dumps(' '.join(words))}")
    words[30], words[300:302] = "[red]thirty\x1b", []
    shell("fork", "t@a", "--name", "b", "--no-run", "--set", f"token={json.dumps(' '.join(words))}")
    shown = " ".join(shell("diff", "t@a", "t@b").stdout.split())
    assert r"... w24 w25 w26 w27 w28 w29 [-w30-]{+[red]thirty\x1b+} w31" in shown
    assert "w36 ... w294 w295 w296 w297 w298 w299 [-w300 w301 -]w302" in shown
    step = json.loads(shell("show", "t@b", "--json").stdout)["step"]
    assert f"They part at step {step}, where t@b edited token." in shown

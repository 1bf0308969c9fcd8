"""The shell examples of the docs run, in order, and print what the docs quote."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.shell import Shell

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"


def run_line(shell, line):
    program, *arguments = shlex.split(line, comments=True)
    code = 1 if line.endswith("# exits 1") else 0
    if program == "export":
        shell.env.update([arguments[0].split("=")])
        return ""
    if program == "forkpoint":
        done = shell(*arguments, code=code)
    else:
        start = {"python": [], "pytest": ["-m", "pytest"]}[program]
        done = subprocess.run(
            [sys.executable, "-B", *start, *arguments],
            cwd=shell.folder,
            env={**shell.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert not code or "the invoice adds up to" in done.stdout
    return done.stdout + done.stderr


@pytest.mark.parametrize("page", ["tutorial.md", "debugger.md", "experiments.md"])
def test_the_shell_examples(page, tmp_path):
    shell, printed = Shell(tmp_path), None
    text = (DOCS / page).read_text(encoding="utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        lines = block.splitlines()
        if language == "sh":
            printed = "".join(run_line(shell, line) for line in lines)
        elif language == "text":
            assert [line for line in lines if line not in printed] == [], printed
        elif language == "diff":
            old, new = (line[1:] for line in lines)
            agent = tmp_path / "agent.py"
            agent.write_text(agent.read_text().replace(old, new))
    assert printed

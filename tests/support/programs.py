"""Runs Python programs in a process of their own: snippets, examples and the docs' blocks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def python(folder, *arguments, **environment):
    """The finished process, which must have succeeded."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_program(program, *arguments):
    """The program can import from `support`."""
    python(TESTS, "-c", program, *arguments)


def output_of_example(script, folder):
    done = python(folder, script)
    assert done.stderr == ""
    return done.stdout.splitlines()


def doc_program(code, name):
    """A parameter for `run_doc_program`, marked if it needs a server."""
    return pytest.param(code, id=name, marks=[pytest.mark.postgres] if "PG_URL" in code else [])


def run_doc_program(code, folder, request):
    environment = {"PG_URL": request.getfixturevalue("postgres_url")} if "PG_URL" in code else {}
    (folder / "example.py").write_text(code, encoding="utf-8")
    python(folder, folder / "example.py", **environment)


on_the_same_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the kept files hold digests of Python 3.11's bytecode"
)

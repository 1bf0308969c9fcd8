"""A release's examples, doc programs and generated test run unchanged on today's code."""

import json
import shutil
from pathlib import Path

import pytest

from support.programs import doc_program, output_of_example, python, run_doc_program

KEPT = Path(__file__).with_name("c8d102f")
OUTPUTS = json.loads((KEPT / "examples/outputs.json").read_text())
DOC_PROGRAMS = [
    doc_program(file.read_text(encoding="utf-8"), file.stem)
    for file in sorted(KEPT.glob("docs/*.py"))
]


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_example_prints_what_it_did(name, tmp_path):
    assert output_of_example(KEPT / f"examples/{name}.py", tmp_path) == OUTPUTS[name]


@pytest.mark.slow
@pytest.mark.parametrize("code", DOC_PROGRAMS)
def test_a_doc_program_runs(code, tmp_path, request):
    run_doc_program(code, tmp_path, request)


@pytest.mark.slow
def test_a_generated_test_passes(tmp_path):
    shutil.copytree(KEPT / "made_test", tmp_path, dirs_exist_ok=True)
    done = python(tmp_path, "-m", "pytest", "-q", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in done.stdout

"""A quick run of the generated cases. `python -m differential --help` tells how to run more."""

import pytest

from differential import comparing, driving
from differential.generation import generate
from differential.shrinking import shrink

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 15 else []) for seed in range(150)]


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_case(seed):
    verdict = comparing.judge(generate(seed))
    assert verdict.compared
    assert not verdict.found, f"PYTHONPATH=tests python -m differential --show {seed} --shrink"


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    class Forgetful(driving.Program):
        def __init__(self, api, case, patience):
            if api.name == "forkpoint":
                case = {**case, "graph": {**case["graph"], "after": []}}
            super().__init__(api, case, patience)

    monkeypatch.setattr(driving, "Program", Forgetful)
    nodes = {"a": {"edges": ["b"], "custom": True}, "b": {"edges": ["c"]}, "c": {"plain": True}}
    case = {
        "graph": {"start": {"edges": ["a"]}, "nodes": nodes, "after": ["a"]},
        "actions": [{"do": "input"}, {"do": "update"}],
    }
    verdict = comparing.judge(case)
    assert verdict.found
    smallest = shrink(case, verdict.outcome)
    assert smallest["graph"]["nodes"] == {"a": {"edges": ["b"]}, "b": {}}
    assert len(smallest["actions"]) == 1

"""Generated cases on LangGraph's engine. `python -m differential --plugged` runs more."""

import pytest

from differential import plugged
from differential.generation import generate

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 12 else []) for seed in range(48)]
A_JOIN_EDITED_IN_PLACE = 700
A_TOPIC_EXTENDED_IN_PLACE = 102


@pytest.mark.parametrize("seed", [*SEEDS, A_JOIN_EDITED_IN_PLACE, A_TOPIC_EXTENDED_IN_PLACE])
def test_generated_case(seed):
    verdict = plugged.judge(generate(seed), *plugged.variant(seed))
    assert verdict.compared
    assert not verdict.found, f"PYTHONPATH=tests python -m differential --plugged --show {seed}"

"""LangGraph's own contract for a checkpointer."""

import asyncio

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import Capability

from forkpoint.langgraph import ForkpointSaver


@pytest.mark.parametrize("capability", [capability.value for capability in Capability])
def test_capability(saver, capability):
    @checkpointer_test(name="ForkpointSaver")
    async def registered():
        yield ForkpointSaver(saver)

    result = asyncio.run(validate(registered, capabilities={capability})).results[capability]
    assert result.failures == []
    assert result.detected
    assert result.tests_passed

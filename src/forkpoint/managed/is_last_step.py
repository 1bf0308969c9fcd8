"""LangGraph's longer path to the names of `forkpoint.managed`."""

from forkpoint.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]

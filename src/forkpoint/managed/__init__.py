"""Annotations for state keys that the engine fills in. They are never stored."""

from typing import Annotated, TypeAlias

from forkpoint.engine.channels import Managed

__all__ = ["IsLastStep", "RemainingSteps"]

RemainingSteps: TypeAlias = Annotated[int, Managed(lambda remaining: remaining)]
IsLastStep: TypeAlias = Annotated[bool, Managed(lambda remaining: remaining == 1)]

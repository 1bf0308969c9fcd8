"""`DeltaChannel`, at the path that LangGraph has for it."""

from forkpoint.channels import DeltaChannel

__all__ = ["DeltaChannel"]

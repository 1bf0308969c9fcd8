"""`EphemeralValue`, at the path that LangGraph has for it."""

from forkpoint.channels import EphemeralValue

__all__ = ["EphemeralValue"]

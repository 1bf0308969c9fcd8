"""`UntrackedValue`, at the path that LangGraph has for it."""

from forkpoint.channels import UntrackedValue

__all__ = ["UntrackedValue"]

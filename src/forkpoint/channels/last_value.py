"""`LastValue`, at the path that LangGraph has for it."""

from forkpoint.channels import LastValue

__all__ = ["LastValue"]

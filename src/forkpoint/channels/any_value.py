"""`AnyValue`, at the path that LangGraph has for it."""

from forkpoint.channels import AnyValue

__all__ = ["AnyValue"]

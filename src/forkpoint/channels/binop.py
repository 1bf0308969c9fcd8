"""`BinaryOperatorAggregate`, at the path that LangGraph has for it."""

from forkpoint.channels import BinaryOperatorAggregate

__all__ = ["BinaryOperatorAggregate"]

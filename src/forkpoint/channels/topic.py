"""`Topic`, at the path that LangGraph has for it."""

from forkpoint.channels import Topic

__all__ = ["Topic"]

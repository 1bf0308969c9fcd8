"""What `forkpoint check` finds out about a project that uses LangGraph, without running it."""

"""The step loop: running tasks, applying their writes and planning the next step."""

"""The debugger's web page: a view of `forkpoint.timeline`. It needs the `ui` extra."""

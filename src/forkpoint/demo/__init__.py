"""The agent that `forkpoint demo` debugs. It runs offline."""

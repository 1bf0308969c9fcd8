"""Mistakes that the user can correct, and exit codes."""

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


class UserError(Exception):
    """Ends a command with its message as one line. Say the cause, then the way out."""

"""The `forkpoint` command: views of the library, with no logic of their own."""

from forkpoint.cli.main_command import main

__all__ = ["main"]

"""The options that say what a trial may really do, for every command that runs one."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args

import typer

from forkpoint.cli.errors import UserError
from forkpoint.cli.options import option

Command = Callable[..., None]

_MODES = "live, recorded (reuse an unchanged call) or offline (also refuse any other)"


class Policy(NamedTuple):
    """As they were typed. Each field has the name of its flag."""

    recorded: Annotated[
        bool, typer.Option("--recorded", help="Short for --models recorded --tools recorded.")
    ] = False
    offline: Annotated[
        bool, typer.Option("--offline", help="Short for --models offline --tools offline.")
    ] = False
    models: Annotated[str | None, option("--models", "MODE", f"Model calls: {_MODES}.")] = None
    tools: Annotated[str | None, option("--tools", "MODE", "The same for tools and tasks.")] = None
    stub: Annotated[
        list[str] | None,
        option("--stub", "NAME=module:function", "Stand in for a tool or a task. Repeatable."),
    ] = None
    live: Annotated[
        list[str] | None, option("--live", "NAME", "Really run this tool or task. Repeatable.")
    ] = None
    answers: Annotated[
        str | None,
        option("--answers", "WHEN", "Reuse a recorded answer: same_state, always or never."),
    ] = None
    ignore: Annotated[
        list[str] | None,
        option("--ignore", "REGEX", "Text that does not tell two calls apart. Repeatable."),
    ] = None
    match: Annotated[
        str | None, option("--match", "HOW", "Find a call's recording by inputs or by position.")
    ] = None
    turns: Annotated[
        str | None, option("--turns", "one|all", "With all, go on through the later inputs.")
    ] = None

    def words(self) -> list[str]:
        """The same options, for a command that is offered."""
        words = []
        for name, given in self._asdict().items():
            if given is True:
                words.append(f"--{name}")
            elif given:
                for value in given if isinstance(given, list) else [given]:
                    words += [f"--{name}", value]
        return words

    def stub_targets(self) -> dict[str, str]:
        """For each stubbed name, where its function is."""
        targets: dict[str, str] = {}
        for given in self.stub or ():
            name, _, target = given.partition("=")
            if not name or ":" not in target:
                raise UserError(
                    "--stub takes NAME=module:function, as in --stub refund=fakes:refund, "
                    f"not {given!r}."
                )
            if targets.setdefault(name, target) != target:
                raise UserError(f"--stub names {name} twice. Keep one of them.")
        return targets

    def settings(self) -> dict[str, Any]:
        """The `ReplaySettings` that were chosen. It imports the stubs, so load the app first."""
        from forkpoint.cli.app_loader import load_function

        both = "offline" if self.offline else "recorded" if self.recorded else None
        settings = {
            "models": self.models or both,
            "tools": self.tools or both,
            "stubs": {
                name: load_function(target, f"the arguments of {name}")
                for name, target in self.stub_targets().items()
            },
            "live": self.live,
            "answers": self.answers,
            "ignore": self.ignore,
            "match": self.match,
            "turns": self.turns,
        }
        return {name: value for name, value in settings.items() if value}

    def check(self) -> None:
        from forkpoint.engine.calls.tape import CallMatch, CallMode
        from forkpoint.timeline.replay.settings import AnswerMode, Turns

        kinds = {"models": CallMode, "tools": CallMode, "answers": AnswerMode, "turns": Turns}
        for name, kind in {**kinds, "match": CallMatch}.items():
            if (given := getattr(self, name)) not in (None, *get_args(kind)):
                raise UserError(f"--{name} is one of {', '.join(get_args(kind))}, not {given!r}.")
        self.stub_targets()


NO_POLICY = Policy()


def takes_policy(*names: str) -> Callable[[Command], Command]:
    """Offer a command's parameter `policy` as options: those named, or else all of them."""
    options = [
        parameter
        for parameter in inspect.signature(Policy).parameters.values()
        if not names or parameter.name in names
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**given: Any) -> None:
            policy = Policy(**{each.name: given.pop(each.name) for each in options})
            policy.check()
            command(**given, policy=policy)

        parameters = [
            parameter
            for own in inspect.signature(command).parameters.values()
            for parameter in (options if own.name == "policy" else [own])
        ]
        # Typer reads both.
        vars(expanded)["__signature__"] = inspect.Signature(parameters)
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate

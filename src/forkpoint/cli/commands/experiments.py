"""Commands that run the app on copies, and never write to the database: backtest and why."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.commands.history import (
    Age,
    Prefix,
    Reason,
    Search,
    Since,
    Status,
    Where,
    read_filters,
)
from forkpoint.cli.database import Database
from forkpoint.cli.errors import FAILED, INTERRUPTED, UserError
from forkpoint.cli.options import (
    App,
    Config,
    Context,
    Db,
    Json,
    Limit,
    Place,
    Yes,
    argument,
    option,
)
from forkpoint.cli.policy import NO_POLICY, Policy, takes_policy
from forkpoint.errors import ForkpointError, UnrecordedCallError

if TYPE_CHECKING:
    from forkpoint.cli.run_support import Setup
    from forkpoint.timeline.experiments.results import BacktestReport

_ONE_TURN_POLICY = [name for name in Policy._fields if name != "turns"]

Hosts = Annotated[
    list[str] | None,
    option("--allow-host", "HOST[:PORT]", "A node's own code may connect to it. Repeatable."),
]
Subjects = Annotated[
    list[str] | None,
    argument("[THREAD...|FOLDER]", "Thread ids, or a folder of exports. Default: every thread."),
]
Sample = Annotated[int | None, option("--sample", "N", "Take N of them at random.", min=1)]
Seed = Annotated[int, option("--seed", "N", "Decides which ones --sample takes.")]
Compare = Annotated[
    str | None,
    option("--compare", "WHAT", "state or actions. Default: actions if models may run."),
]
IgnoredPaths = Annotated[
    list[str] | None,
    option("--ignore-path", "PATH", "It may differ, as in items[*].updated_at. Repeatable."),
]
Check = Annotated[
    str | None,
    option("--check", "FUNCTION", "Gets a turn's old and new state, and returns if it is fine."),
]
Baseline = Annotated[
    str | None, option("--baseline", "GRAPH", "The old app. It runs too, to measure the noise.")
]
Concurrency = Annotated[
    int | None,
    option("--concurrency", "N", "Threads at once. Default: 8 if calls may run, else 1.", min=1),
]
MaxTokens = Annotated[
    int | None, option("--max-tokens", "N", "Start no turn once N tokens are spent.", min=1)
]
Junit = Annotated[str | None, option("--junit", "FILE", "Also write the report as JUnit XML.")]
Save = Annotated[
    str | None, option("--save", "FILE", "Keep the trials and the report in a new database.")
]


@takes_policy(*_ONE_TURN_POLICY)
def backtest(
    subjects: Subjects = None,
    status: Status = None,
    reason: Reason = None,
    prefix: Prefix = "",
    older_than: Age = None,
    since: Since = None,
    where: Where = None,
    search: Search = "",
    limit: Limit = 0,
    sample: Sample = None,
    seed: Seed = 0,
    policy: Policy = NO_POLICY,
    hosts: Hosts = None,
    compare: Compare = None,
    ignored: IgnoredPaths = None,
    check: Check = None,
    baseline: Baseline = None,
    concurrency: Concurrency = None,
    max_tokens: MaxTokens = None,
    junit: Junit = None,
    save: Save = None,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run the app on past threads, and report what changes.

    Each turn runs from its own history, on a copy. Models and tools are offline unless --models or
    --tools says otherwise. It exits 1 if a turn is changed, broken or blocked, or if none ran.

    It also exits 1 if it stops at --max-tokens, after the turns under way have finished. Ctrl-C
    gives the report so far, though LangGraph's engine may first wait for a sync node. The text has
    the 20 largest groups, and --json has them all, with every thread and turn.

    Examples:
      forkpoint backtest --app support:build --since 7d --where release=v1
      forkpoint backtest --app support:build --sample 200 --models live --max-tokens 2000000
      forkpoint backtest order-17 order-18 --app agent:graph --save trials.db
      forkpoint backtest tests/threads/ --app agent:graph --junit backtest.xml
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import backtest as view
    from forkpoint.cli.views import junit as junit_view

    if compare not in (None, "state", "actions"):
        raise UserError(f"--compare is state or actions, not {compare!r}.")
    filters = read_filters(status, reason, prefix, older_than, since, where, search)
    folder = _folder_among(subjects or [])
    setup = Setup(Database.choose(db), app, config, context, policy)
    target, given = setup.require_target(), setup.read_config()
    saved = None if save is None else Database(save, "option")
    for flag, file in (("--junit", junit), ("--save", save if saved and saved.is_file else None)):
        _check_output(flag, file)
    options = {"threads": None if folder else subjects or None, "folder": folder, **filters}
    options |= {"limit": limit or None, "sample": sample, "seed": seed, "save": save}
    options |= {"compare": compare, "ignore_paths": ignored or ()}
    options |= {"concurrency": concurrency, "max_tokens": max_tokens}
    report = _run_backtest(setup, target, given, hosts, check, baseline, as_json, options)
    if as_json:
        terminal.print_json(view.document(report))
    else:
        terminal.print_rows(view.lines(report, None if folder else setup.database, saved))
    if junit is not None:
        with _refusals():
            Path(junit).expanduser().write_bytes(junit_view.document(report))
    if not report.passed:
        raise typer.Exit(INTERRUPTED if report.stopped == "interrupted" else FAILED)


def _run_backtest(
    setup: "Setup",
    target: str,
    config: dict[str, Any] | None,
    hosts: list[str] | None,
    check: str | None,
    baseline: str | None,
    as_json: bool,
    options: dict[str, Any],
) -> "BacktestReport":
    """Load the user's code and run. `options` are the other arguments of `Timeline.backtest`."""
    from forkpoint.checkpoint.memory import MemorySaver
    from forkpoint.cli.app_loader import load_function, loaded
    from forkpoint.cli.views.backtest import progress_bar
    from forkpoint.timeline import Timeline

    report = None
    with suppress(KeyboardInterrupt), terminal.reserving_stdout(as_json), ExitStack() as stack:
        enter = stack.enter_context
        database = setup.database
        in_memory = Timeline(MemorySaver(encryption_key=database.key))
        timeline = enter(in_memory if options["folder"] else database.timeline("read"))
        graph = enter(loaded(target, timeline.open_app(target, None, config)))
        settings = _settings(setup, config, hosts)
        judge = load_function(check, "the old and the new state") if check else None
        # Last, or a module of the old code could be taken for the app's of the same name.
        old = (
            enter(loaded(baseline, timeline.open_app(baseline, None, config))) if baseline else None
        )
        timeline.app = graph
        with _refusals(), progress_bar() as progress:
            report = timeline.backtest(
                check=judge, baseline=old, progress=progress, **options, **settings
            )
        if report.stopped == "interrupted":
            raise KeyboardInterrupt  # Closing the Timeline any other way waits for a sync node.
    if report is None:
        raise typer.Exit(INTERRUPTED)
    return report


Good = Annotated[
    str | None,
    option("--good", "PLACE", "Where the node succeeded. Default: the most similar such state."),
]
Bad = Annotated[
    str | None,
    option("--bad", "FUNCTION", "Gets a state, and returns if it is wrong. For a run that ended."),
]
MaxTrials = Annotated[int, option("--max-trials", "N", "How often the step may run.", min=1)]
TrialSeconds = Annotated[
    float, option("--trial-seconds", "N", "How long one trial may take.", min=0.001, max=86400)
]


@takes_policy(*_ONE_TURN_POLICY)
def why(
    place: Place,
    good: Good = None,
    bad: Bad = None,
    max_trials: MaxTrials = 200,
    trial_seconds: TrialSeconds = 30,
    policy: Policy = NO_POLICY,
    hosts: Hosts = None,
    yes: Yes = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the values that make a step fail, by experiment.

    It runs the failed node many times on a copy, with parts of a state in which it succeeded, and
    asks first. Models and tools are offline unless --models, --tools or --live says otherwise.

    The fork command that it prints applies the good values that JSON can express exactly and that
    hold no password. It exits 1 if the trials could not decide. Without a terminal it needs --yes.

    Examples:
      forkpoint why order-17 --app agent:graph
      forkpoint why order-17 --good order-16 --stub refund=fakes:refund --app agent:graph
      forkpoint why order-18 --bad checks:total_is_wrong --yes --app agent:graph
    """
    from forkpoint.cli.app_loader import load_predicate, loaded
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import why as view

    setup = Setup(Database.choose(db), app, config, context, policy)
    target, given = setup.require_target(), setup.read_config()
    with (
        terminal.reserving_stdout(as_json),
        setup.database.timeline("read") as timeline,
        loaded(target, timeline.open_app(target, place, given)),
        _refusals(),
        ExitStack() as spinner,
    ):

        def before_trial(node: str, done: int) -> None:
            if done == 0:
                _ask_first(node, max_trials, policy, yes)
                spinner.enter_context(terminal.working(f"Trying {node}"))

        found = timeline.why(
            place,
            good=good,
            bad=load_predicate(bad) if bad else None,
            max_trials=max_trials,
            trial_seconds=trial_seconds,
            progress=before_trial,
            **_settings(setup, given, hosts),
        )
    if as_json:
        terminal.print_json(found)
    else:
        view.report(found, setup)
    if found.conclusion == "unresolved":
        raise typer.Exit(FAILED)


def _ask_first(node: str, most: int, policy: Policy, yes: bool) -> None:
    modes = {"models": policy.models, "tools": policy.tools}
    both = "recorded" if policy.recorded and not policy.offline else "offline"
    live = [kind for kind, mode in modes.items() if (mode or both) != "offline"]
    live += policy.live or ()
    notice = (
        f"The code of node {node!r} will run many times (at most {most:,}), with whatever it "
        "does to files or open connections."
    )
    if live:
        notice += f" These may really be called each time: {', '.join(live)}."
    if yes:
        terminal.say((notice, "dim"), stderr=True)
    elif sys.stdin.isatty():
        terminal.confirm(f"{notice} Go on?", "run")
    else:
        raise UserError(f"{notice} If that is harmless, give --yes.")


def _settings(
    setup: "Setup", config: dict[str, Any] | None, hosts: list[str] | None
) -> dict[str, Any]:
    """The `TrialSettings` that were chosen. It imports the user's code, so load the app first."""
    from forkpoint.cli.app_loader import load_context

    context = None if setup.context is None else load_context(setup.context)
    return {"config": config, "context": context, "allow_hosts": hosts, **setup.policy.settings()}


def _folder_among(names: list[str]) -> str | None:
    """A thread may share its name with a folder, so one counts only with exports or a slash."""
    for name in names:
        path = Path(os.path.expanduser(name))
        is_export = name.endswith(".forkpoint") and os.path.isfile(path)
        has_exports = os.path.isdir(path) and any(path.rglob("*.forkpoint"))
        if is_export or has_exports or name.endswith(("/", os.sep)):
            if len(names) > 1:
                raise UserError(f"{name} is a path. Give one folder of exports, or thread ids.")
            return name
    return None


def _check_output(flag: str, file: str | None) -> None:
    """Check an output path before the trials, which may be slow and cost money."""
    if file is None:
        return
    path = Path(os.path.expanduser(file))
    if file == ":memory:" or os.path.isdir(path):
        raise UserError(f"{flag} takes the path of a file, not {file!r}.")
    with _refusals():
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _refusals() -> Iterator[None]:
    """Make one line of whatever ends an experiment, with its options as they are typed here."""
    from forkpoint.cli.error_text import brief

    try:
        yield
    except (UserError, UnrecordedCallError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ForkpointError) or type(error) is ValueError:
            raise UserError(text.with_flags(str(error))) from error
        if isinstance(error, OSError) and error.filename:
            raise UserError(f"{error.filename}: {error.strerror}.") from error
        raise UserError(f"The experiment stopped: {brief(error)}") from error

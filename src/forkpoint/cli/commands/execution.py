"""Commands that need the graph: run, resume, fork, replay and make-test."""

from typing import Annotated

import typer

from forkpoint.cli import terminal, text
from forkpoint.cli.database import Database, find_thread
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import (
    APP_HELP,
    Answer,
    App,
    Config,
    Context,
    Db,
    Input,
    Json,
    Name,
    Place,
    Question,
    RunThread,
    Yes,
    argument,
    names_object,
    option,
    read_answer,
    read_edits,
    read_input,
)
from forkpoint.cli.policy import NO_POLICY, Policy, takes_policy

Target = Annotated[str, argument("GRAPH", f"{APP_HELP}.")]


def run(
    target: Target,
    thread: RunThread,
    input: Input = None,
    answer: Answer = None,
    question: Question = None,
    yes: Yes = False,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run a graph on a thread, or continue the thread.

    GRAPH is a StateGraph, a compiled graph or an @entrypoint, or a function that makes one: sync,
    async or a context manager, with no argument or with a config. Its checkpoints go to the
    database of this command, whichever checkpointer it was compiled with.

    In scripts, give --question the whole id: a repeated command then runs nothing, and cannot
    answer the next question. Ctrl-C keeps every finished step and leaves the thread failed;
    continuing it runs the stopped nodes again.

    Examples:
      forkpoint run agent.py:graph --thread t1 --input '{"topic": "tides"}'
      forkpoint run my_app.agent:graph --thread t2 --input @input.json
      forkpoint run langgraph.json:agent --thread t3 --input @input.json
      forkpoint run agent.py:graph --thread t1
      forkpoint run agent.py:graph --thread t1 --answer '"yes"'
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    given = read_input(input, answer, question)
    setup = Setup(Database.choose(db), target, config, context, may_create=True)
    with (
        run_result.interruptible("To continue:", setup.command("resume", thread), as_json),
        # The file appears with the first checkpoint, so a refused run creates nothing.
        setup.open(as_json, thread, is_new_input=input is not None) as launcher,
    ):
        saver = launcher.timeline.saver
        if input is None:
            setup.database.require_thread(saver, thread, "To start it, give --input.")
            outcome = launcher.resume(thread, [] if answer is None else [given], question, yes)
        else:
            if (info := find_thread(saver, thread)) and info.status not in ("done", "running"):
                at = f" at {info.node}" if info.node else ""
                terminal.warn(
                    f"Thread {thread!r} was {info.status}{at}. New input starts the "
                    "graph again on its state; without --input it would have continued."
                )
            outcome = launcher.start(thread, given, yes)
    run_result.report(outcome, setup, as_json, counts_calls=input is None)


@takes_policy()
def resume(
    place: Place,
    answer: Answer = None,
    question: Question = None,
    policy: Policy = NO_POLICY,
    yes: Yes = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Continue a paused, failed or stalled thread or branch.

    Every call is really made, unless a trial branch is given --models, --tools and the like again.
    It asks first if ForkpointSaver alone wrote the thread, and so it may still be running.

    Examples:
      forkpoint resume order-17 --app agent:graph
      forkpoint resume order-17@fix --answer '"yes"' --app agent:graph
      forkpoint resume order-17@fix --answer true --tools offline --app agent:graph
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    answers = read_answer(answer, question)
    setup = Setup(Database.choose(db), app, config, context, policy)
    with (
        run_result.interruptible("To continue:", setup.command("resume", place), as_json),
        setup.open(as_json, place) as launcher,
    ):
        outcome = launcher.resume(place, answers, question, yes)
    run_result.report(outcome, setup, as_json)


Edits = Annotated[
    list[str] | None,
    option("--set", "PATH=JSON", "Replace a value, bypassing its reducer. Repeatable."),
]
NoRun = Annotated[bool, typer.Option("--no-run", help="Make the branch, and run nothing.")]


@takes_policy()
def fork(
    place: Place,
    name: Name = None,
    edits: Edits = None,
    no_run: NoRun = False,
    policy: Policy = NO_POLICY,
    yes: Yes = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Start a branch with edited state, and run it to its end.

    The thread's head stays where it is. Every call after PLACE is really made again, unless
    --models, --tools or --stub says otherwise.

    --set refuses an unknown key, and one that the pending input would overwrite: fork the next step
    instead. A message as show --json prints it stays a message. --no-run needs the app only to edit
    inside an object.

    Examples:
      forkpoint fork order-17@7 --name fix --set total=120 --app agent:graph
      forkpoint fork order-17@plan --set 'tone="calm"' --recorded --app agent:graph
      forkpoint fork order-17 --name later --set items=@items.json --no-run
    """
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    if no_run and (words := policy.words()):
        raise UserError(f"{words[0]} is about running. Leave out --no-run, or give it to resume.")
    values = read_edits(edits or ())
    setup = Setup(Database.choose(db), app, config, context, policy)
    log = setup.database.command("log", place)
    with (
        run_result.interruptible("To find the new branch:", log, as_json),
        setup.open(as_json, place, needs_app=not no_run) as launcher,
    ):
        launcher.announce("Forking", place)
        launcher.check_context(place, yes or no_run)
        how = {"set": values, "run": not no_run}
        outcome = launcher.outcome(launcher.call(launcher.timeline.fork, place, name, **how))
    if no_run and not as_json:
        branch = f"{outcome.result.thread_id}@{outcome.result.branch}"
        edited = f", with {text.names(list(values))} edited" if values else ""
        terminal.say((f"Made branch {branch!r}", "bold green"), f"{edited}.")
        if outcome.view.next:
            waiting = text.names(outcome.view.next)
            terminal.offer(f"To run it, starting with {waiting}:", setup.command("resume", branch))
    else:
        if outcome.result.status == "done" and not outcome.ran:
            earlier = f"{outcome.result.thread_id}@NODE"
            terminal.warn(f"No node runs after {place}. To run one on the edit, fork {earlier}.")
        run_result.report(outcome, setup, as_json)


Until = Annotated[str | None, option("--until", "NODE", "Pause before this node runs.")]
Pdb = Annotated[
    bool,
    typer.Option(
        "--pdb", help="Enter pdb at the next node, or at --until's, and at any exception."
    ),
]
Times = Annotated[
    int | None, option("--times", "N", "Replay N times, and report the steps that vary.", min=2)
]


@takes_policy()
def replay(
    place: Place,
    name: Name = None,
    until: Until = None,
    pdb: Pdb = False,
    times: Times = None,
    policy: Policy = NO_POLICY,
    yes: Yes = False,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run again from a place, on a new branch.

    The thread's head stays where it is. Every call after PLACE is really made again, unless
    --models, --tools or --stub says otherwise.

    Examples:
      forkpoint replay order-17@plan --recorded --app agent:graph
      forkpoint replay order-17@0 --offline --until pay --app agent:graph
      forkpoint replay order-17@0 --models live --tools offline --turns all --app agent:graph
      forkpoint replay order-17@0 --offline --stub refund=fakes:refund --app agent:graph
      forkpoint replay order-17 --pdb --app agent:graph
      forkpoint replay order-17@0 --times 5 --app agent:graph
    """
    from forkpoint.cli.progress import ProgressDisplay
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    if times and (pdb or name):
        raise UserError(f"--times makes several branches. Leave out --{'pdb' if pdb else 'name'}.")
    setup = Setup(Database.choose(db), app, config, context, policy)
    log = setup.database.command("log", place)
    with (
        run_result.interruptible("To find the new branch:", log, as_json),
        setup.open(as_json, place) as launcher,
    ):
        timeline = launcher.timeline
        launcher.progress = ProgressDisplay(terminal.console(stderr=True), debugging=pdb)
        launcher.announce("Replaying", place, needs_nodes=True)
        launcher.check_context(place, yes)
        if times:
            repetition = launcher.call(timeline.repeat, place, times, until=until)
        else:
            result = launcher.call(timeline.replay, place, name, until=until, pdb=pdb)
            outcome = launcher.outcome(result)
    if times:
        run_result.report_repetition(repetition, setup, as_json)
    else:
        run_result.report(outcome, setup, as_json)


TestFile = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE", help="The test file to write.")
]
Bad = Annotated[
    str | None,
    option("--bad", "FUNCTION", "Also fail if this function is true of the final state."),
]


@takes_policy("stub", "live", "ignore", "match")
def make_test(
    place: Place,
    output: TestFile,
    bad: Bad = None,
    policy: Policy = NO_POLICY,
    app: App = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a pytest file that starts from a place, offline.

    The test fails while a node raises, and passes once that is fixed. Its fixture, written beside
    it, holds the whole thread. A tool or a task that failed has no result to reuse, so the test
    really runs it, unless it has a --stub.

    It overwrites neither file.

    Examples:
      forkpoint make-test order-17 --app agent:graph -o tests/test_order.py
      forkpoint make-test order-17@plan --bad checks:bad --app agent:graph -o test_plan.py
    """
    from forkpoint.cli.app_loader import load_context, load_predicate, loaded
    from forkpoint.cli.run_support import Setup

    database = Database.choose(db)
    target = Setup(database, app).require_target()
    with (
        terminal.reserving_stdout(as_json),
        database.timeline("read") as timeline,
        # Loaded now, so that a misspelt name is not left for the test to trip over.
        loaded(target, timeline.open_app(target, place)),
    ):
        if bad is not None:
            load_predicate(bad)
        view = timeline.show(place, fold=True)
        value, is_named = load_context(context)(view.thread_id), names_object(context or "")
        if not is_named and not isinstance(value, dict | None):
            raise UserError("The --context of a test is a JSON object, or module:name.")
        settings = policy.settings()  # It loads the stubs, which the test gets by name.
        settings["stubs"] = policy.stub_targets()
        with terminal.working("Writing the test"):
            given = context if is_named else value
            test, fixture = timeline.make_test(
                place, output, target, bad=bad, context=given, **settings
            )
        live = timeline.live_in_test(place, stubs=settings["stubs"], live=policy.live or ())
        if problem := timeline.missing_context(place, value):
            terminal.warn(text.with_flags(problem))
    if as_json:
        terminal.print_json({"test": test, "fixture": fixture} | ({"live": live} if live else {}))
        return
    terminal.say((f"Wrote {test}", "bold green"), f" and its fixture, {fixture}.")
    check = f"a node raises, or {bad} is true at the end" if bad else "a node raises"
    terminal.say(f"It starts with {text.names(view.next)}, and fails while {check}.")
    if live:
        terminal.say((f"Each run of the test really calls: {', '.join(live)}.", "bold yellow"))
        terminal.say(f"To prevent that, make it with --stub {live[0]}=module:function.")
    else:
        terminal.say("No model, tool or task really runs in it.")
    terminal.say(("The fixture holds every stored value of the thread.", "dim"))
    terminal.offer("To run it:", terminal.pytest_command(str(test)))

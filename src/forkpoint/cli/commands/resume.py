"""`forkpoint resume`"""

from forkpoint.cli.database import Database
from forkpoint.cli.options import Answer, App, Config, Context, Db, Json, Place, Question
from forkpoint.cli.parsing import read_answer

EXAMPLES = (
    "resume order-17 --app agent:graph",
    """resume order-17@fix --answer '"yes"' --app agent:graph""",
)


def resume(
    place: Place,
    answer: Answer = None,
    question: Question = None,
    app: App = None,
    config: Config = None,
    context: Context = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Continue a paused, failed or stalled thread or branch."""
    from forkpoint.cli.run_support import Setup
    from forkpoint.cli.views import run_result

    answers, setup = read_answer(answer, question), Setup(Database.choose(db), app, config, context)
    with (
        run_result.interruptible("To continue:", setup.command("resume", place), as_json),
        setup.open(as_json) as launcher,
    ):
        outcome = launcher.resume(place, answers, question)
    run_result.report(outcome, setup, as_json)

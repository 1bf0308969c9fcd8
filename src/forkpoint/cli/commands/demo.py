"""`forkpoint demo`"""

from forkpoint.cli import terminal
from forkpoint.cli.database import Database
from forkpoint.cli.options import Db, Json

EXAMPLES = ("demo", "demo --db demo.db")


def demo(db: Db = None, as_json: Json = False) -> None:
    """Watch an agent fail at step 8 of 10, and get fixed from there.

    It needs no key and no network. It adds one new thread to the database, and touches no other.
    """
    from forkpoint.cli.tour import Tour

    out = terminal.console()
    out.quiet = as_json
    report = Tour(Database.choose(db), out).give()
    if as_json:
        terminal.print_json(report)

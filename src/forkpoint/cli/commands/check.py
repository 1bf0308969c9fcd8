"""The command that says how a LangGraph project can move to forkpoint."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from forkpoint.cli import terminal, text
from forkpoint.cli.errors import UserError
from forkpoint.cli.options import Json, argument

if TYPE_CHECKING:
    from forkpoint.cli.check.report import CheckReport, Finding

ProjectPath = Annotated[
    str, argument("[PATH]", "A folder, a Python file or a notebook. Default: this folder.")
]


def check(path: ProjectPath = ".", as_json: Json = False) -> None:
    """Say how a LangGraph project can move to forkpoint.

    Reads its Python files and notebooks, and runs none of them. Lists the LangGraph names that it
    uses, those that forkpoint's engine lacks, and the libraries that need LangGraph's engine.

    It ends with the way in, which --json gives as way_in: "import", "attach" or null. The exit code
    is 0 for each.

    It skips virtual environments and hidden folders. A graph or a saver is followed through
    imports, assignments, annotations and returns, but not through an unannotated parameter or a
    container. Libraries are looked up in the project's virtual environments and in forkpoint's own.
    Of a file that cannot be parsed, only the imports are read.

    Examples:
      forkpoint check
      forkpoint check src/agent.py --json
    """
    from dataclasses import asdict

    from forkpoint.cli.check.report import report_on
    from forkpoint.cli.check.sources import read_project

    root = Path(os.path.expanduser(path))
    if not (os.path.isdir(root) or os.path.isfile(root)):
        raise UserError(f"There is no folder or file {path!r}. Name your project's folder.")
    with terminal.working(f"Reading {path}"):
        project = read_project(root)
        if not project.sources:
            raise UserError(f"{path!r} has no Python file or notebook. Name your project's folder.")
        if not any(source.parts for source in project.sources) and project.sources[0].problems:
            raise UserError(f"{project.sources[0].path}: {project.sources[0].problems[0]}")
        report = report_on(project, root)
    if as_json:
        terminal.print_json(asdict(report))
        return
    _print_findings(report)
    for problem in report.problems:
        terminal.warn(f"{problem['file']}: {problem['problem']}")
    _print_way_in(report)


def _print_findings(report: "CheckReport") -> None:
    terminal.say(f"Read {text.count(report.files, 'file')}.")
    modules: dict[str, list[str]] = {}
    for finding in report.offered:
        module, _, name = finding.name.rpartition(".")
        modules.setdefault(module, []).append(name)
    if modules:
        terminal.say()
        terminal.say(("Offered under the same name", "bold"))
    for module, names in modules.items():
        terminal.say("  ", (f"{module}: ", "dim"), ", ".join(names))
    _print_section("Lacking in forkpoint's engine", report.lacking)
    _print_section("Libraries that need LangGraph's engine", report.libraries)
    if report.installed and report.way_in == "import":
        terminal.say()
        terminal.say(
            (f"Need LangGraph, but are not imported: {text.names(report.installed)}.", "dim")
        )


def _print_section(heading: str, findings: "list[Finding]") -> None:
    if findings:
        terminal.say()
        terminal.say((heading, "bold"))
    for finding in findings:
        first, *others = finding.places
        more = f" and {len(others)} more" if others else ""
        style = "red" if finding.needs_langgraph else "yellow"
        terminal.say("  ", (finding.name, style), (f"  {first}{more}", "dim"))
        if finding.way_round:
            terminal.say(f"    {finding.way_round}")


def _print_way_in(report: "CheckReport") -> None:
    terminal.say()
    if report.way_in is None:
        terminal.say("Nothing that was read imports LangGraph, or a library that needs it.")
    elif report.way_in == "attach":
        causes = [f.name for f in (*report.libraries, *report.lacking) if f.needs_langgraph]
        terminal.say(("Stay on LangGraph's engine", "bold"), f", because of {text.names(causes)}.")
        terminal.say("Wrap your compiled graph (docs/langgraph.md):")
        terminal.say(("  from forkpoint.langgraph import attach", "cyan"))
        terminal.say(('  graph = attach(graph, "app.db")', "cyan"))
    else:
        terminal.say(
            ("Change the imports", "bold green"),
            " from langgraph to forkpoint (docs/migration.md).",
        )
        if report.lacking:
            edits = text.count(len(report.lacking), "edit")
            terminal.say(f"Also make the {edits} above, or use attach (docs/langgraph.md).")
        for file in report.server_files:
            terminal.say(
                f"LangGraph's server runs only LangGraph's graphs. To go on serving {file} with "
                "it, give it forkpoint's saver instead (docs/langgraph.md)."
            )

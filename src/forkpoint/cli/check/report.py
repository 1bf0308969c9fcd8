"""The result of a check: what a project uses, what stands in its way, and which way in fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forkpoint.cli.check import gaps, libraries, offered
from forkpoint.cli.check.sources import ProjectFiles
from forkpoint.cli.check.usage import ProjectUsage, SourceLine


@dataclass(frozen=True)
class Finding:
    name: str
    places: list[str]
    way_round: str | None = None
    needs_langgraph: bool = False


@dataclass(frozen=True)
class CheckReport:
    way_in: Literal["import", "attach"] | None
    """None if the project uses neither LangGraph nor a library that does."""
    files: int
    offered: list[Finding]
    lacking: list[Finding]
    libraries: list[Finding]
    installed: list[str]
    """Packages that require LangGraph, and that the project does not import."""
    server_files: list[str]
    problems: list[dict[str, str]]


def report_on(project: ProjectFiles, root: Path) -> CheckReport:
    usage = ProjectUsage(project.sources, _local_modules(project, root))
    installed = libraries.installed_dependents(project.environments)
    names: defaultdict[str, set[SourceLine]] = defaultdict(set)
    ties: defaultdict[str, set[SourceLine]] = defaultdict(set)
    for name, places in usage.names.items():
        if name.startswith("langgraph."):
            names[offered.public_part(name.removeprefix("langgraph."))] |= places
        elif library := libraries.library_of(name, installed):
            ties[library] |= places
    # A module is worth naming only if nothing in it is.
    used = [name for name in sorted(names) if not any(n.startswith(f"{name}.") for n in names)]
    missing = {
        (f"langgraph.{name}", gaps.way_round(name)): names[name]
        for name in used
        if not offered.has_name(name)
    }
    # Without LangGraph's own names, a method such as add_node() belongs to another library.
    missing |= sorted(usage.lacking.items()) if used else []
    lacking = [
        Finding(name, _places(places), way.advice, not way.is_edit)
        for (name, way), places in missing.items()
    ]
    stays = bool(ties) or any(finding.needs_langgraph for finding in lacking)
    problems = [(str(s.path), problem) for s in project.sources for problem in s.problems]
    problems += [(file, "A statement is nested too deeply to read.") for file in usage.too_deep]
    return CheckReport(
        way_in="attach" if stays else "import" if used else None,
        files=len(project.sources),
        offered=[Finding(f"langgraph.{n}", _places(names[n])) for n in used if offered.has_name(n)],
        lacking=lacking,
        libraries=[Finding(name, _places(ties[name]), None, True) for name in sorted(ties)],
        installed=sorted({*installed.values()} - ties.keys()),
        server_files=[str(file) for file in project.server_files],
        problems=[{"file": file, "problem": problem} for file, problem in problems],
    )


def _local_modules(project: ProjectFiles, root: Path) -> set[str]:
    """The project's own modules, which may be installed and require LangGraph too.

    A folder or a file is often named after the library that it uses, as `examples/deepagents`.
    """
    names = {root.resolve().name} if (root / "__init__.py").is_file() else set()
    for source in project.sources:
        names.update(
            source.path.relative_to(root).with_suffix("").parts if source.path != root else ()
        )
    return {name for name in names if not libraries.is_known(name)}


def _places(locations: Iterable[SourceLine]) -> list[str]:
    return [
        f"{file}:{line}" if cell is None else f"{file}:cell {cell}:{line}"
        for file, cell, line in sorted(locations)
    ]

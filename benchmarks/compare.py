"""Time forkpoint beside LangGraph and print the tables of docs/performance.md.

Each measurement is a fresh process on a fresh database. The engines take turns, and the best of
--repeat runs counts. PostgreSQL is a throw-away server on loopback.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from chart import draw
from measuring import Figures, best, import_seconds, measure
from workloads import CAN_USE_DELTA, WORKLOADS
from yardsticks import STEPS

DATABASES = {"memory": "memory", "sqlite": "SQLite", "postgres": "PostgreSQL"}
PARTS = ("peer", "plugged", "commit", "encryption", "growth", "head", "import")


class Row(NamedTuple):
    ours: Figures
    default: Figures
    best: Figures
    """LangGraph's better figure, with or without DeltaChannel, for time and for size apart."""


@contextmanager
def located(db):
    if db != "postgres":
        yield db
        return
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.servers import PostgresServer

    with PostgresServer() as server:
        yield server.url


def table(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def line(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare(workload, where, repeat):
    ours, default, delta = [], [], []
    for _ in range(repeat):
        ours.append(measure("forkpoint", workload, where))
        default.append(measure("langgraph", workload, where))
        if workload in CAN_USE_DELTA:
            delta.append(measure("langgraph", workload, where, delta=True))
    return Row(best(ours), best(default), best(default + delta))


def peer(db, where, options):
    sizes = () if db == "memory" else ("kB", "Default kB", "Best kB", "Smaller")
    table(DATABASES[db], "Workload", "Seconds", "LangGraph default", "Best", "Faster", *sizes)
    ratios = {}
    for workload in options.workloads:
        ours, default, peak = row = compare(workload, where, options.repeat)
        ratios[workload] = peak.seconds / ours.seconds
        cells = [f"{figures.seconds:.3f}" for figures in row] + [f"**{ratios[workload]:.1f}x**"]
        if sizes:
            cells += [f"{figures.stored_kb:,}" for figures in (ours, default, peak)]
            cells.append(f"**{peak.stored_kb / ours.stored_kb:.1f}x**")
        line(workload, *cells)
    return ratios


def plugged(db, where, options):
    title = f"On LangGraph's engine and {DATABASES[db]}"
    table(title, "Workload", "Faster", "kB", "LangGraph's kB", "Smaller")
    for workload in options.workloads:
        runs = [
            [measure("langgraph", workload, where, plugged=is_on) for is_on in (True, False)]
            for _ in range(options.repeat)
        ]
        ours, own = (best(same) for same in zip(*runs, strict=True))
        sizes = (
            f"{ours.stored_kb:,}",
            f"{own.stored_kb:,}",
            f"{own.stored_kb / ours.stored_kb:.1f}x",
        )
        line(workload, f"{own.seconds / ours.seconds:.1f}x", *sizes)


def commit(db, where, options):
    table(f"A step of `loop` on {DATABASES[db]}", "Bare commit", "forkpoint", "DBOS", "LangGraph")
    jobs = [("forkpoint", name) for name in ("bare_commit", "loop", "dbos_loop")]
    runs = [
        [measure(*job, where) for job in [*jobs, ("langgraph", "loop")]]
        for _ in range(options.repeat)
    ]
    line(*(f"{1000 * best(same).seconds / STEPS:.2f} ms" for same in zip(*runs, strict=True)))


def encryption(db, where, options):
    table(f"Encryption on {DATABASES[db]}", "Workload", "Seconds", "Encrypted", "Time", "Size")
    for workload in ("loop", "agent", "chat"):
        runs = [
            [measure("forkpoint", workload, where, encrypted=is_on) for is_on in (False, True)]
            for _ in range(options.repeat)
        ]
        plain, encrypted = (best(same) for same in zip(*runs, strict=True))
        costs = (f"{new / old - 1:+.0%}" for old, new in zip(plain[:2], encrypted[:2], strict=True))
        line(workload, f"{plain.seconds:.3f}", f"{encrypted.seconds:.3f}", *costs)


def growth(db, where, options):
    table(f"Ten times the work on {DATABASES[db]}", "Workload", "Time", "Disk", "Peak memory")
    for workload in options.workloads:
        usual, large = (
            best(
                [measure("forkpoint", workload, where, scale=scale) for _ in range(options.repeat)]
            )
            for scale in (1, 10)
        )
        disk = f"{large.stored_kb / usual.stored_kb:.1f}x" if usual.stored_kb else ""
        line(workload, f"{large.seconds / usual.seconds:.1f}x", disk, f"{large.peak_mb} MB")


def head(db, where, options):
    table(
        f"Reading the head on {DATABASES[db]}",
        "Count",
        "After that many steps",
        "Among that many threads",
    )
    for count in (100, 100_000):
        names = ("head_after_steps", "head_among_threads")
        took = [measure("forkpoint", name, where, scale=count).seconds for name in names]
        line(f"{count:,}", *(f"{1000 * seconds:.2f} ms" for seconds in took))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--db", nargs="+", choices=DATABASES, default=list(DATABASES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write an SVG of the speed-ups here")
    options = parser.parse_args()
    ratios = {}
    for db in options.db:
        with located(db) as where:
            if "peer" in options.parts:
                ratios[DATABASES[db]] = peer(db, where, options)
            for part in (plugged, commit, encryption, growth, head):
                if part.__name__ in options.parts and (db != "memory" or part is growth):
                    part(db, where, options)
    if "import" in options.parts:
        table("Start-up", "", "forkpoint", "LangGraph")
        for label, run in (("Import", False), ("Import, compile and run", True)):
            line(label, *(f"{import_seconds(p, run):.3f} s" for p in ("forkpoint", "langgraph")))
    if options.chart and ratios:
        options.chart.write_text(draw(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()

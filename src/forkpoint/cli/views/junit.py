"""A backtest's report as JUnit XML, with a test case for each thread."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from forkpoint.cli import text
from forkpoint.cli.views.backtest import failing_turns, headline, shortfall
from forkpoint.timeline import BacktestReport, BacktestThread, BacktestTurn

_SUITE = "forkpoint.backtest"
_NOT_XML = re.compile("[\ufffe\uffff]")
"""All that XML forbids and `text.safe` lets through."""


def document(report: BacktestReport) -> bytes:
    root = Element("testsuites")
    suite = _add(root, "testsuite", name=_SUITE, time=f"{report.after.seconds:.3f}")
    for thread in report.threads:
        _add_case(suite, thread)
    if problem := shortfall(report):  # Or a reader of this file alone would see a pass.
        _add(_add(suite, "testcase", classname=_SUITE, name="(backtest)"), "error", message=problem)
    totals = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for total, tag in totals.items():
        suite.set(total, str(len(suite.findall(f".//{tag}"))))
    indent(root)
    written: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return written + b"\n"


def _add_case(suite: Element, thread: BacktestThread) -> None:
    seconds = sum(turn.after.seconds for turn in thread.turns)
    case = _add(suite, "testcase", classname=_SUITE, name=thread.thread_id, time=f"{seconds:.3f}")
    account = "\n".join(_account(turn) for turn in thread.turns if turn.outcome != "same")
    if failing := failing_turns(thread):
        message = _account(failing[0]).partition("\n")[0]
        _add(case, "failure", account, type=failing[0].outcome, message=message)
    elif thread.outcome == "skipped":
        _add(case, "skipped", message=text.with_flags(thread.reason or ""))
    elif account:
        _add(case, "system-out", account)


def _account(turn: BacktestTurn) -> str:
    found = turn.difference
    said = f"{headline(found)}\n{found.detail}" if found else turn.reason
    return text.with_flags(f"Turn {turn.turn} is {turn.outcome}: {said}".rstrip())


def _add(parent: Element, tag: str, content: str = "", **attributes: str) -> Element:
    child = SubElement(parent, tag, {k: _legal(text.safe(v)) for k, v in attributes.items()})
    child.text = _legal(text.safe_lines(content)) or None
    return child


def _legal(words: str) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], words)

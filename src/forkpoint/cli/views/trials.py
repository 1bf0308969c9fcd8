"""What a trial really did, and what it took from the recording or from a stub."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from forkpoint.cli import text
from forkpoint.cli.terminal import line
from forkpoint.timeline import BranchSummary, CallReport, RunResult, to_json

_MOST_CALLS = 5
_SOURCES = {"live": "made", "stub": "stubbed", "recorded": "reused"}


def _savings(*results: RunResult) -> str:
    parts = [
        f"{text.count(sum(r.calls_reused for r in results), 'call')} reused",
        f"{sum(r.calls_made for r in results):,} made",
        f"{text.count(sum(r.tokens_saved for r in results), 'token')} saved",
    ]
    if stubbed := sum(result.calls_stubbed for result in results):
        parts.insert(2, f"{stubbed:,} stubbed")
    if answers := sum(result.answers_reused for result in results):
        parts.append(f"{text.count(answers, 'answer')} reused")
    return ", ".join(parts) + "."


def _call_lines(calls: Sequence[CallReport]) -> Iterator[Text]:
    """Which calls really ran, which were stubbed and which were reused. No live one is left out."""
    for source, word in _SOURCES.items():
        counted = Counter((c.kind, c.name, c.node) for c in calls if c.source == source)
        shown = counted.most_common(None if source == "live" else _MOST_CALLS)
        for (kind, name, node), times in shown:
            often = f", {times:,} times" if times > 1 else ""
            yield line((f"  {word}: ", "dim"), name, (f" ({kind}) in {node}{often}", "dim"))
        if len(counted) > len(shown):
            yield line((f"  and {len(counted) - len(shown):,} more", "dim"))


def result_lines(*results: RunResult) -> Iterator[Text]:
    yield line((_savings(*results), "bold"))
    yield from _call_lines([call for result in results for call in result.calls])
    if held := sum(result.writes_held for result in results):
        yield line(
            ("  held: ", "dim"), f"{text.count(held, 'write')} to the store, which is unchanged"
        )
    answers = [answer for result in results for answer in result.answers]
    for said in dict.fromkeys(_answer_text(a.question, a.answer, a.changed) for a in answers):
        yield line("  ", said)
    if left := max(result.turns_left for result in results):
        yield line((f"{text.count(left, 'later turn')} left out.", "yellow"))


def branch_lines(branches: Sequence[BranchSummary]) -> Iterator[Text]:
    for branch in branches:
        if branch.calls or branch.reused_answers:
            yield line()
            yield line("On ", (branch.name, "bold green"), ":")
            yield from _call_lines(branch.calls or ())
            for question in branch.reused_answers or ():
                yield line("  ", _answer_text(question.value, question.answer))


def _answer_text(question: Any, answer: Any, changed: str | None = None) -> str:
    asked, given = (
        text.shortened(text.safe(json.dumps(to_json(value), ensure_ascii=False)), 80)
        for value in (question, answer)
    )
    if changed is None:
        return f"answer reused: {given} to {asked}"
    return f"answer withheld: {given} to {asked}, since {changed} has changed"

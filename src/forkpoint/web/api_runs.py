"""The API's GET requests about what runs did: calls, times, memories, and experiments."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Response

from forkpoint.storage.reader import despite_pruning
from forkpoint.web import backtests
from forkpoint.web.api_read import Place
from forkpoint.web.calls import CallDetail, MemoryUse, call_details, memory_uses
from forkpoint.web.context import Context
from forkpoint.web.investigations import InvestigationView
from forkpoint.web.schemas import document, refusals
from forkpoint.web.waterfall import TurnTotals, Waterfall, turn_totals
from forkpoint.web.waterfall import waterfall as spans_from

router = APIRouter(prefix="/api", responses=refusals())

Offset = Annotated[int, Query(ge=0, le=10**9)]


@router.get("/calls", response_model=list[CallDetail])
def calls(site: Context, place: Place, offset: Offset = 0) -> Response:
    """List 20 of the calls that the step from a checkpoint made, with their results."""
    return document(despite_pruning(lambda: call_details(site.reader.locate(place), offset)))


@router.get("/memories", response_model=list[MemoryUse])
def memories(site: Context, place: Place, offset: Offset = 0) -> Response:
    """List 20 of the reads and writes of the long-term store by the step from a checkpoint."""
    return document(despite_pruning(lambda: memory_uses(site.reader.locate(place), offset)))


@router.get("/waterfall", response_model=Waterfall)
def waterfall(
    site: Context, place: Place, limit: Annotated[int, Query(ge=1, le=10**6)] = 300
) -> Response:
    """Get the tasks and calls from a checkpoint to the end of its turn, for up to 100 steps."""
    line = site.reader.line(place)
    return document(spans_from(site.reader.locate(place), line, limit))


@router.get("/turns", response_model=list[TurnTotals])
def turns(site: Context, place: Place) -> Response:
    """Get the time, calls and tokens of up to 10 turns, from a checkpoint on."""
    line = site.reader.line(place)
    return document(turn_totals(site.reader.locate(place), line))


@router.get("/why", response_model=InvestigationView | None)
def investigation(site: Context, place: Place) -> Response:
    """Get the progress or the result of this server's latest `why` at a checkpoint, if any."""
    return document(site.investigations.at(site.reader.locate(place)))


@router.get("/backtest", response_model=backtests.BacktestSummary | None)
def backtest(site: Context) -> Response:
    """Get the totals and groups of the backtest that is saved in this database, if any."""
    report = site.backtest.report(site.reader)
    return document(report and backtests.summary(report))


@router.get("/backtest-threads", response_model=backtests.BacktestPage)
def backtest_threads(
    site: Context,
    group: Annotated[int | None, Query(ge=1, description="Its number, from 1.")] = None,
    search: Annotated[str, Query(description="Text in the id or the outcome.")] = "",
    offset: Offset = 0,
) -> Response:
    """List 50 threads of the saved backtest."""
    report = site.backtest.require(site.reader)
    return document(backtests.thread_page(report, group, search, offset))


@router.get("/backtest-turn", response_model=backtests.TurnPair)
def backtest_turn(
    site: Context,
    thread: str,
    turn: Annotated[int | None, Query(ge=1, description="Default: the first to differ.")] = None,
) -> Response:
    """Get what the tasks of one turn wrote, in the original and in the saved backtest's trial."""
    report = site.backtest.require(site.reader)
    return document(backtests.turn_pair(site.reader, report, thread, turn))

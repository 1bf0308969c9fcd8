"""Logging a task's reads and writes of a long-term store, and handing a trial's to its overlay."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import product
from types import MethodType
from typing import Any

from forkpoint.codec import freeze
from forkpoint.engine.calls.isolation import trial_overlay
from forkpoint.engine.calls.recorded_calls import CallSite, current_site
from forkpoint.engine.driver.effects import Program, acomplete, complete
from forkpoint.errors import UnstorableValueError
from forkpoint.storage.fork_writer import now
from forkpoint.storage.task_log import Accessed
from forkpoint.store import base
from forkpoint.store.base import GetOp, Op, PutOp, SearchOp
from forkpoint.store.matching import own_op
from forkpoint.store.operations import api_of, call, operation_of, plain_result, request_of
from forkpoint.store.overlay import Overlay

_METHODS = ("get", "search", "put", "delete", "list_namespaces", "batch")
_ALL_METHODS = (*_METHODS, *(f"a{name}" for name in _METHODS))

_diverting = threading.Lock()
_is_inside: ContextVar[bool] = ContextVar("forkpoint_in_store", default=False)
"""True while an operation is being carried out, so that the stores beneath do not log it again."""


def for_task(store: Any, site: CallSite | None) -> Any:
    """What a task of our engine gets. In a real run, LangGraph's stores reach it as they are."""
    overlay = trial_overlay(site)
    is_wanted = overlay or (site and isinstance(store, base.BaseStore))
    return with_recording(store, lambda: site, overlay) if is_wanted else store


def with_recording(store: Any, site: Callable[[], CallSite | None], overlay: Overlay | None) -> Any:
    """`site` and `overlay` serve the threads that a node starts, which have no task's context."""
    if isinstance(store, StoreProxy) or api_of(store) is None:
        return store
    records_itself = overlay is None and getattr(store, "_records_itself", False)
    return store if records_itself else StoreProxy(store, site, overlay)


@contextmanager
def diverting(stores: Iterable[Any]) -> Iterator[None]:
    """While a trial runs, its tasks reach its overlay through any reference to these stores.

    Tools often close over the store. Calls from anywhere else pass through.
    """
    foreign = [
        store
        for store in stores
        if api_of(store) and hasattr(store, "__dict__") and not hasattr(store, "_records_itself")
    ]
    _count_trials(foreign, 1)
    try:
        yield
    finally:
        _count_trials(foreign, -1)


def _count_trials(stores: Iterable[Any], change: int) -> None:
    """A store has a `_Diversion` over each method for as long as any trial uses it."""
    with _diverting:
        for store, name in product(stores, _ALL_METHODS):
            own = vars(store)
            diversion = own.setdefault(name, _Diversion(store, name))
            if isinstance(diversion, _Diversion):
                diversion.trials += change
                if not diversion.trials:
                    del own[name]


class _Diversion:
    def __init__(self, store: Any, name: str) -> None:
        self._store, self._name, self._method = store, name, getattr(store, name)
        self.trials = 0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        site = current_site()
        if _is_inside.get() or (overlay := trial_overlay(site)) is None:
            return self._method(*arguments, **options)
        proxy = StoreProxy(self._store, lambda: site, overlay)
        return getattr(proxy, self._name)(*arguments, **options)


def recorded_batch(
    store: Any, ops: Iterable[Any], perform: Callable[[list[Any]], Program[list[Any]]]
) -> Program[list[Any]]:
    """For the `batch` of our own stores, which a node may reach by any route."""
    given, site = list(ops), current_site()
    run = partial(perform, given)
    return _operate(store, lambda: [*map(own_op, given)], run, site, trial_overlay(site))


def unrecorded(program: Program[Any]) -> Program[Any]:
    was_inside = _is_inside.get()
    _is_inside.set(True)
    try:
        return (yield from program)
    finally:
        _is_inside.set(was_inside)


def _operate(
    store: Any,
    describe: Callable[[], Sequence[Op]],
    perform: Callable[[], Program[list[Any]]],
    site: CallSite | None,
    overlay: Overlay | None,
) -> Program[list[Any]]:
    if _is_inside.get() or not (site or overlay):
        return (yield from perform())
    started = now()
    if overlay is None:
        results: list[Any] = yield from unrecorded(perform())
        ops: Sequence[Op] = ()
        with suppress(TypeError, ValueError):  # A subclass may take arguments of its own.
            ops = describe()
        for number, (op, result) in enumerate(zip(ops, results, strict=False)):
            found = None if isinstance(op, PutOp) else plain_result(op, result)
            _log(site, op, found, started + number)
        return results
    results = []
    for op in describe():
        base.validate_op_namespace(op)
        if isinstance(op, PutOp):
            overlay.write(store, op)
            _log(site, op, None, now(), held=overlay.name_of(store))
            results.append(None)
        else:
            found, reused = yield from unrecorded(overlay.read(store, op, site))
            _log(site, op, found, now(), reused=reused)
            results.append(_result(api_of(store), op, found))
    return results


def _log(
    site: CallSite | None,
    op: Op,
    found: list[Any] | None,
    started: int,
    reused: bool = False,
    held: str | None = None,
) -> None:
    request, is_whole = request_of(op), True
    try:
        image = freeze({"request": request, "result": found}, "the item")
    except UnstorableValueError:
        names = {name: request[name] for name in ("namespace", "key") if name in request}
        image, is_whole = {"request": names, "result": None}, False
    if site:
        site.log_access(
            Accessed(0, "", operation_of(op), b"", 0, started, (), reused, held, is_whole), image
        )


def _result(api: Any, op: Op, found: list[Any]) -> Any:
    if isinstance(op, GetOp):
        items = (api.Item(**{k: v for k, v in item.items() if k != "score"}) for item in found)
        return next(items, None)
    if isinstance(op, SearchOp):
        return [api.SearchItem(**item) for item in found]
    return [tuple(namespace) for namespace in found]


class _OpCollector(base.BaseStore):
    """Turns a call of a store's method into its operations."""

    def __init__(self, store: Any) -> None:
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self.ops: list[Op] = []

    def batch(self, ops: Iterable[Op]) -> list[base.Result]:
        self.ops += map(own_op, ops)
        return [None] * len(self.ops)

    async def abatch(self, ops: Iterable[Op]) -> list[base.Result]:
        return self.batch(ops)


class StoreProxy:
    """Stands for a store of any class, to `isinstance` too."""

    def __init__(
        self, store: Any, site: Callable[[], CallSite | None], overlay: Overlay | None
    ) -> None:
        vars(self).update(_proxied=store, _find_site=site, _overlay=overlay)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self._proxied)

    def __eq__(self, other: object) -> bool:
        return bool(self._proxied == other)

    def __hash__(self) -> int:
        return hash(self._proxied)

    def __repr__(self) -> str:
        return repr(self._proxied)

    def __copy__(self) -> StoreProxy:
        return self

    def __deepcopy__(self, memo: object) -> StoreProxy:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._proxied, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *arguments, **options: complete(self._use(name, arguments, options))
        if name in _ALL_METHODS:

            async def use(*arguments: Any, **options: Any) -> Any:
                return await acomplete(self._use(name[1:], arguments, options))

            return use
        found = getattr(self._proxied, name)
        # A subclass's own method, such as `remember`, calls `put` on what it is bound to.
        is_method = inspect.ismethod(found) and found.__self__ is self._proxied
        return MethodType(found.__func__, self) if is_method else found

    def _use(self, method: str, arguments: Sequence[Any], options: dict[str, Any]) -> Program[Any]:
        store, is_batch = self._proxied, method == "batch"
        if is_batch:  # Its operations are gone through twice.
            arguments, options = [list(arguments[0] if arguments else options["ops"])], {}

        def describe() -> list[Op]:
            unset = api_of(store).NOT_PROVIDED
            given = {name: value for name, value in options.items() if value is not unset}
            getattr(collector := _OpCollector(store), method)(*arguments, **given)
            return collector.ops

        def perform() -> Program[list[Any]]:
            result = yield from call(store, method, *arguments, **options)
            return result if is_batch else [result]

        site = current_site() or self._find_site()
        overlay = self._overlay or trial_overlay(site)
        results = yield from _operate(store, describe, perform, site, overlay)
        return results if is_batch else results[0]

"""Looking up and keeping what a node or an @task returned, under its `CachePolicy`.

A cache gets only bytes, so any object with the methods of `BaseCache` will do. A hit must leave
the thread as running the node would, so a result that depends on more than the input, or that
does more than return, is not kept.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from hashlib import blake2b
from typing import Any
from uuid import uuid4

from forkpoint.codec import ATOMS, Image, freeze, pack, thaw, unpack
from forkpoint.codec.format import TypeTag
from forkpoint.constants import PREVIOUS
from forkpoint.engine.blueprint import NodeSpec
from forkpoint.engine.calls.call_key import code_digest
from forkpoint.engine.calls.input_digest import input_digest
from forkpoint.engine.channels import is_overwrite
from forkpoint.engine.driver.effects import Either, Program
from forkpoint.engine.frame import Scope
from forkpoint.engine.langgraph_values import native
from forkpoint.engine.progress import TaskOutcome
from forkpoint.errors import ForkpointWarning, UnstorableValueError
from forkpoint.storage.records import TaskKind
from forkpoint.types import CacheKey, CachePolicy

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]

_CHECKSUM_BYTES = 8


def namespace_of(node: NodeSpec, is_call: bool = False) -> tuple[str, ...]:
    """Where a node's or an @task's entries are, for every version of its code."""
    assert node.action is not None
    source = node.action.source
    while isinstance(source, partial):
        source = source.func
    named = source if hasattr(source, "__qualname__") else type(source)
    function = f"{getattr(named, '__module__', '')}.{named.__qualname__}"
    return ("__pregel_ns_writes", function, *(() if is_call else (node.name,)))


def clear(cache: Any, namespaces: list[tuple[str, ...]]) -> Program[None]:
    if namespaces:  # To some caches, an empty list means all.
        yield Either(lambda: cache.clear(namespaces), lambda: cache.aclear(namespaces))


def policy_of(scope: Scope) -> CachePolicy[Any] | None:
    """None if this run of the node or the @task is to leave the cache alone."""
    frame = scope.frame
    policy = scope.node.cache_policy or frame.blueprint.cache_policy
    if policy is None or scope.node.action is None or _has_asked(scope):
        return None
    # A subgraph that goes on from a pause may have been edited meanwhile.
    return None if _any_inside(scope.index, scope.path, frame.progress.calls) else policy


class CacheEntry:
    """The entry for one task or one @task call."""

    def __init__(self, scope: Scope, policy: CachePolicy[Any], arguments: Arguments) -> None:
        self._frame, self._arguments = scope.frame, arguments
        self._is_call = scope.outer is not None
        self._who = f"{'task' if self._is_call else 'node'} {scope.name!r}"
        namespace = namespace_of(scope.node, self._is_call)
        self._key = CacheKey(namespace, self._digest(scope.node, policy), policy.ttl)
        self.is_hit = False
        self.value: Any = None
        self._inputs: dict[Any, Any] = {}
        self._digests: dict[Any, bytes] | None = None
        self._result: list[Image] | UnstorableValueError | None = None
        """The image to keep, in a list since None is an image too."""
        self._new_message_ids: list[str] = []

    def look_up(self) -> Program[None]:
        cache, key = self._frame.options.cache, self._key[:2]
        found = yield Either(lambda: cache.get([key]), lambda: cache.aget([key]))
        if not (data := found.get(key)):  # An entry that was withdrawn is empty.
            return
        try:
            packed = data[_CHECKSUM_BYTES:]
            if data[:_CHECKSUM_BYTES] != self._checksum(packed):
                raise ValueError("It fails its checksum.")
            image, self._new_message_ids = unpack(packed)
            self.value = thaw(image, self._frame.blueprint.classes, strict=True)
            self.is_hit = True
        except Exception as error:  # A class may have changed since, and refuses its old fields.
            self._warn(f"could not be read ({type(error).__name__}), so it runs again.")

    def watch(self, scope: Scope) -> None:
        """Before each attempt: note the objects that it could edit in place."""
        self._inputs = self._shared_objects(scope)
        if self._digests is None:
            self._digests = {name: input_digest(part) for name, part in self._inputs.items()}

    def capture(self, value: Any) -> None:
        """Take the result's image, before a reducer or the caller can edit it."""
        try:
            value = value if self._is_call else native(value)
            self._result = [freeze(value, f"the cached result of {self._who}")]
        except UnstorableValueError as error:
            self._result = error

    def drop_if_uncacheable(self, scope: Scope, outcome: TaskOutcome | None = None) -> None:
        """Drop the captured result if a hit could not stand in for this attempt."""
        problem = None
        if _has_asked(scope):
            self._result = None  # A resume value holds for its own thread only.
        elif scope.links:
            problem = "it runs a subgraph that keeps its state, with checkpointer=True."
        elif outcome and _holds_untracked(scope, outcome):
            problem = "it holds an UntrackedValue, which is never stored."
        elif self._has_edited(outcome):
            problem = "its input was edited in place, which a hit would skip. Return the edit."
        if problem:
            self._result = None
            self._warn(f"is not kept: {problem}")
        elif outcome:
            made = _messages(scope, outcome)
            self._new_message_ids = [message.id for message, is_known in made if not is_known]

    def renew_message_ids(self, scope: Scope, outcome: TaskOutcome) -> None:
        """A message that was new must not replace what an earlier hit added to this thread."""
        for message, is_known in _messages(scope, outcome) if self._new_message_ids else ():
            if is_known and message.id in self._new_message_ids:
                message.id = str(uuid4())

    def write(self) -> Program[None]:
        if isinstance(self._result, UnstorableValueError):
            raise self._result
        if self._result is not None:
            packed = pack([*self._result, self._new_message_ids])
            yield from self._set(self._checksum(packed) + packed, self._key.ttl)

    def withdraw(self) -> Program[None]:
        """Take back what `write` kept. A cache cannot delete one entry, so it is emptied."""
        if self._result is not None:
            yield from self._set(b"", 1)

    def _set(self, data: bytes, ttl: float | None) -> Program[None]:
        cache, pairs = self._frame.options.cache, {self._key[:2]: (data, ttl)}
        try:
            yield Either(lambda: cache.set(pairs), lambda: cache.aset(pairs))
        except Exception as error:  # The work is done, and the run must not lose it.
            self._warn(f"could not be written. {type(error).__name__}: {error}")

    def _digest(self, node: NodeSpec, policy: CachePolicy[Any]) -> str:
        assert node.action is not None
        args, kwargs = self._arguments
        if policy.key_func is None:
            parts = [self._default_key((args, dict(kwargs)) if self._is_call else args[0])]
        else:
            parts = [self._own_key(policy.key_func)]
        if any(what == "previous" for _, what in node.action.parameters):
            parts.append(self._default_key(self._frame.position.values.get(PREVIOUS)))
        node.code = node.code or _code_of(node.action.source)
        return blake2b(
            pack([node.code, policy.key_func is None, parts]), digest_size=16
        ).hexdigest()

    def _default_key(self, given: Any) -> Image:
        try:
            return _in_order(freeze(given, "input"))
        except UnstorableValueError as error:
            raise UnstorableValueError(
                f"The input of {self._who} cannot be hashed for the cache. Give its CachePolicy a "
                f"key_func that returns a str or bytes for the parts that matter. {error}"
            ) from None

    def _own_key(self, key_func: Callable[..., Any]) -> Image:
        try:
            key = key_func(*self._arguments[0], **self._arguments[1])
        except Exception as error:
            error.add_note(f"In the key_func of {self._who}.")
            raise
        if not isinstance(key, str | bytes):
            raise TypeError(
                f"The key_func of {self._who} must return a str or bytes, and returned "
                f"{type(key).__name__}."
            )
        return str.__str__(key) if isinstance(key, str) else bytes(key)

    def _checksum(self, packed: bytes) -> bytes:
        return blake2b(packed, digest_size=_CHECKSUM_BYTES, key=self._key.key.encode()).digest()

    def _shared_objects(self, scope: Scope) -> dict[Any, Any]:
        """The input's objects that an edit in place would reach. A node's own dict is a copy."""
        position = self._frame.position
        parts: dict[Any, Any]
        if self._is_call:
            parts = dict(enumerate([*self._arguments[0], *self._arguments[1].values()]))
        elif (task := position.tasks[scope.index]).kind in TaskKind.WITH_ARGUMENT:
            given = task.argument
            parts = {(k,): v for k, v in given.items()} if type(given) is dict else {(): given}
        else:
            keys = scope.node.view.keys
            parts = {k: position.values.get(k) for k in ([keys] if isinstance(keys, str) else keys)}
        return {name: part for name, part in parts.items() if type(part) not in ATOMS}

    def _has_edited(self, outcome: TaskOutcome | None) -> bool:
        channels, before = self._frame.blueprint.channels, self._digests or {}
        writes = (outcome and outcome.writes) or ()
        replaced = {k for k, value in writes if is_overwrite(value) or not channels[k].reducer}
        parts = (part for part in self._inputs.items() if part[0] not in replaced)
        return any(input_digest(part) != before.get(name) for name, part in parts)

    def _warn(self, problem: str) -> None:
        warnings.warn(f"The cache entry of {self._who} {problem}", ForkpointWarning, stacklevel=2)


def withdraw_rejected(outcomes: Iterable[TaskOutcome]) -> Program[None]:
    """Withdraw the cached results that a reducer refused, since every hit would fail too."""
    for outcome in outcomes:
        if outcome.error is not None and outcome.cache_entry is not None:
            yield from outcome.cache_entry.withdraw()


def _messages(scope: Scope, outcome: TaskOutcome) -> Iterator[tuple[Any, bool]]:
    """Each message with an id that goes to a reducer, and whether the state has that id."""
    for key, value in outcome.writes or ():
        held = scope.frame.position.values.get(key)
        made = [m for m in (value if type(value) is list else [value]) if _message_id(m)]
        if made and scope.frame.blueprint.channels[key].reducer:
            known = {*map(_message_id, held)} if isinstance(held, list) else ()
            yield from ((message, message.id in known) for message in made)


def _message_id(value: Any) -> str | None:
    base = getattr(sys.modules.get("langchain_core.messages.base"), "BaseMessage", ())
    is_message = isinstance(value, base) and getattr(value, "type", None) != "remove"
    return value.id if is_message else None


def _any_inside(task: int, path: str, places: Collection[tuple[int, str]]) -> bool:
    inside = (f"{path}/", f"{path}?")
    return any(index == task and other.startswith(inside) for index, other in list(places))


def _has_asked(scope: Scope) -> bool:
    """Whether it has called `interrupt()`, or a task or a subgraph inside it has."""
    questions = scope.frame.run.questions
    return _any_inside(*scope.place_in_root, [*questions.answers, *questions.asked])


def _holds_untracked(scope: Scope, outcome: TaskOutcome) -> bool:
    frame, writes = scope.frame, outcome.writes or []
    if (untracked := frame.untracked) is None:
        return False
    keys = untracked.keys.union(frame.blueprint.untracked_inside.get(scope.name, ()))
    if not keys.isdisjoint([*dict(writes), *(outcome.returned or ())]):
        return True
    live = untracked.live(frame.position.values.items())
    if any(untracked.split_tasks(outcome.routes, live)[1].values()):
        return True
    return any(untracked.without(value, frame.position.values) is not value for _, value in writes)


def _in_order(image: Any) -> Image:
    """An image in which equal dicts and sets are the same, however they were filled."""
    if type(image) is dict:
        return {key: _in_order(image[key]) for key in sorted(image)}
    if type(image) is not list or not image:
        return image
    items, kind = [_in_order(item) for item in image], getattr(image[0], "code", None)
    if kind in (TypeTag.SET, TypeTag.FROZENSET):
        return [items[0], *sorted(map(pack, items[1:]))]
    if kind == TypeTag.DICT:
        pairs = zip(items[1::2], items[2::2], strict=True)
        return [items[0], *sorted(pack(list(pair)) for pair in pairs)]
    return items


def _code_of(source: Any) -> bytes:
    """Tells apart two functions of one name, and a function from its next version."""
    parts: list[Any]
    if (blueprint := getattr(source, "blueprint", None)) is not None and not callable(source):
        nodes = blueprint.nodes.values()
        actions = [a for n in nodes for a in (n.action, n.handler, *(r.action for r in n.routers))]
        parts = [blueprint.fingerprint, *(_code_of(action.source) for action in actions if action)]
    elif callable(source):
        parts = [code_digest(source, class_lines=False)]
    else:  # A runnable is told by its settings, and by the functions that it wraps.
        inner = [getattr(source, name, None) for name in ("func", "afunc", "bound")]
        inner += steps if isinstance(steps := getattr(source, "steps", None), list) else ()
        parts = [input_digest(source), *(_code_of(each) for each in inner if each is not None)]
    return blake2b(pack(parts), digest_size=16).digest()

"""Turns what an engine returns into plain data, with each id replaced by the place it names."""

import dataclasses
import re
from collections import Counter

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b")
# A stored failure that the engine raised itself. Only its type has to match.
_OWN_WORDS = re.compile(r"(GraphRecursionError|InvalidUpdateError)\(")
_CLOCKS = ("created_at", "timestamp")
_SAVER = "__pregel_checkpointer"


def type_name(error):
    """forkpoint raises subclasses that say more. A program catches the class that both have."""
    from langgraph import errors

    return next(
        kind.__name__
        for kind in type(error).__mro__
        if not kind.__module__.startswith("forkpoint") or hasattr(errors, kind.__name__)
    )


class Labels:
    def __init__(self):
        self._known = {}
        self._asked = Counter()

    def learn(self, namespace, oldest_first):
        for number, snapshot in enumerate(oldest_first):
            place = f"{self.text(namespace)}#{number}".replace(":", "").replace("|", "/")
            self._known[snapshot.config["configurable"]["checkpoint_id"]] = f"<{place}>"
            for index, task in enumerate(snapshot.tasks):
                self._known.setdefault(task.id, f"<{place}.{index}>")
                for question in task.interrupts:
                    self._learn_question(question.id, question.value)

    def _learn_question(self, id, value):
        if id not in self._known:
            self._asked[str(value)] += 1
            self._known[id] = f"<question {self._asked[str(value)]}>"

    def text(self, text):
        if len(text) < 32:
            return str(text)
        return _ID.sub(lambda match: self._known.get(match[0], "<id>"), text)

    def plain(self, value):
        if isinstance(value, str):
            return own[1] if (own := _OWN_WORDS.match(value)) else self.text(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, dict):
            return {
                self.plain(key): type(item).__name__ if key in _CLOCKS else self.plain(item)
                for key, item in value.items()
                if key != _SAVER
            }
        if isinstance(value, BaseException):
            return f"raised {type_name(value)}"
        if hasattr(value, "_asdict"):
            return self.plain(value._asdict())
        if isinstance(value, list | tuple):
            return type(value)(map(self.plain, value))
        if dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields"):
            names = getattr(type(value), "model_fields", None) or value.__dataclass_fields__
            fields = {name: getattr(value, name, None) for name in names}
            return self.plain({"class": type(value).__name__, **fields})
        return self.text(repr(value))


def differences(reference, ours, path=()):
    """Yield (path, reference's value, our value) for each smallest part that differs."""
    if reference == ours:
        return
    if isinstance(reference, dict) and isinstance(ours, dict):
        for key in {**reference, **ours}:
            pair = reference.get(key, "(absent)"), ours.get(key, "(absent)")
            yield from differences(*pair, (*path, key))
    elif (
        isinstance(reference, list | tuple)
        and type(reference) is type(ours)
        and len(reference) == len(ours)
    ):
        for index, pair in enumerate(zip(reference, ours, strict=True)):
            yield from differences(*pair, (*path, index))
    else:
        yield path, reference, ours

"""Cuts a case down to the least that still shows its difference."""

from differential.comparing import compare

_NEEDED = {"graph", "actions", "nodes", "start", "do"}


def shrink(case, outcome):
    def still_differs(smaller):
        try:
            return compare(smaller, patience=2).outcome == outcome
        except (ValueError, KeyError, ZeroDivisionError):
            return False  # What is left is no graph, for instance because it has no entry.

    skipped, progress = 0, False
    while True:
        candidates = list(_smaller(case))
        for index in range(skipped, len(candidates)):
            if still_differs(candidates[index]):
                case, skipped, progress = candidates[index], index, True
                break
        else:
            if not progress:
                return case
            skipped, progress = 0, False


def _smaller(value):
    if isinstance(value, dict):
        for key in reversed(value):
            if key not in _NEEDED:
                yield {name: item for name, item in value.items() if name != key}
        if "nodes" in value:
            yield from _entered_later(value)
        for key in value:
            yield from ({**value, key: item} for item in _smaller(value[key]))
    elif isinstance(value, list):
        for index in reversed(range(len(value))):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            yield from ([*value[:index], less, *value[index + 1 :]] for less in _smaller(item))


def _entered_later(graph):
    for name, node in graph["nodes"].items():
        edges = [target for key in ("edges", "route", "goto") for target in node.get(key, ())]
        rest = {other: spec for other, spec in graph["nodes"].items() if other != name}
        if edges:
            yield {**graph, "start": {"route": edges}, "nodes": rest}

"""For written-out programs: run one on both engines and require the same observations."""

import functools
import inspect

from differential.engines import OURS, REFERENCE
from differential.labels import Labels, differences


def on_both(program):
    """Make a test of a function that takes an engine's names and returns what it saw."""

    @functools.wraps(program)
    def test(**parameters):
        reference, ours = (Labels().plain(program(api, **parameters)) for api in (REFERENCE, OURS))
        assert reference, "the program observed nothing"
        found = [
            f"at {path}:\n  langgraph: {theirs}\n  forkpoint: {mine}"
            for path, theirs, mine in differences(reference, ours)
        ]
        assert not found, "\n".join(found[:6])

    # pytest reads the signature for fixtures, and `api` is not one.
    signature = inspect.signature(program)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


def attempt(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception as error:
        return error


def chain(api, schema, *nodes, node_options=None, schemas=None, **options):
    """Compile nodes in a row. Each is a function, or a pair of a name and an action."""
    builder, previous = api.StateGraph(schema, **(schemas or {})), api.START
    for node in nodes:
        name, action = node if isinstance(node, tuple) else (node.__name__, node)
        builder.add_node(name, action, **(node_options or {}))
        builder.add_edge(previous, name)
        previous = name
    return builder.compile(**options)


def thread(name="t", **rest):
    return {"configurable": {"thread_id": name}, **rest}


def history(graph, config):
    return list(graph.get_state_history(config))
